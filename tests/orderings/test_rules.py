import itertools
import random

import pytest

from buglab.orderings.orders import describe_moves, shortest, unmoved
from buglab.orderings.rules import Constraint, broken, derive


def orders_of(size):
    return list(itertools.permutations(range(size)))


def keeping(rules, size, fixed=()):
    return {order for order in orders_of(size) if not broken(rules, order, fixed)}


def test_a_chain_and_one_free_statement_give_the_direct_rules_only():
    valid = {(0, 1, 2, 3, 4), (1, 0, 2, 3, 4), (1, 2, 3, 4, 0)}
    assert [rule.text("ZFBCS") for rule in derive(orders_of(5), valid)] == [
        "F before B",
        "B before C",
        "C before S",
        "Z not between B and S",
    ]


@pytest.mark.parametrize("seed", range(25))
def test_whatever_rules_can_separate_is_separated_with_no_rule_to_spare(seed):
    chance = random.Random(seed)
    made = [Constraint(tuple(chance.sample(range(5), chance.choice((2, 3))))) for _ in range(5)]
    valid = keeping([rule for rule in made if rule.holds(range(5))], 5)
    rules = derive(orders_of(5), valid)
    assert keeping(rules, 5) == valid
    for rule in rules:
        assert keeping([other for other in rules if other != rule], 5) > valid


def test_no_rule_is_invented_for_orders_that_rules_cannot_separate():
    rotations = {(0, 1, 2), (1, 2, 0), (2, 0, 1)}
    assert derive(orders_of(3), rotations) == []


def test_a_fixed_statement_is_named_only_where_the_others_do_not_suffice():
    first_two = {order for order in orders_of(4) if order.index(0) < 2}
    assert derive(orders_of(4), first_two, fixed=[2]) == [Constraint((0, 4))]
    assert derive(orders_of(2), {(0, 1)}, fixed=[1]) == [Constraint((0, 1))]


def test_the_shortest_example_moves_the_fewest_statements_however_far():
    assert shortest([(1, 0, 3, 2, 4), (1, 2, 3, 4, 0)]) == (1, 2, 3, 4, 0)
    assert shortest([(1, 2, 3, 4, 0), (0, 1, 2, 4, 3)]) == (0, 1, 2, 4, 3)


def test_a_swap_is_told_as_a_move_of_the_lesser_statement():
    names = ["backward", "clip", "step"]
    assert describe_moves((0, 2, 1), names, [0, 2]) == "clip moved below step"
    assert describe_moves((1, 0, 2), names, [0, 2]) == "clip moved above backward"


def test_making_the_described_moves_gives_the_order_and_each_goes_the_way_it_says():
    names = list("abcde")
    for order in orders_of(5)[1:]:
        lines, moves = names[:], describe_moves(order, names).split(", ")
        for name, _, side, other in map(str.split, moves):
            assert (names.index(name) < names.index(other)) == (side == "below")
            lines.remove(name)
            lines.insert(lines.index(other) + (side == "below"), name)
        assert lines == [names[index] for index in order]
        assert len(moves) == 5 - len(unmoved(order))
