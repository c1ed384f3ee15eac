import ast
import itertools
import json

import pytest

from buglab.errors import CannotJudge, UsageError
from buglab.orderings.block import Layout

ACCUMULATING = """
for i in range(4):
    loss = mse(net(x), y)
    loss = loss / 2
    loss.backward()
    if i % 2:
        clip(net.parameters(), 0.05)
        opt.step()
        opt.zero_grad()
"""
LOOPS = {
    "roles are observed, not read from names": (
        """
        class Game:
            def step(self): pass
            def zero_grad(self): pass
        optimizer, wipe, go = Game(), opt.zero_grad, opt.step
        for _ in range(2):
            optimizer.zero_grad()
            wipe()
            mse(net(x), y).backward()
            go()
            optimizer.step()
        """,
        "zero_grad:15 forward+backward:16 step:17",
    ),
    "arithmetic belongs to the forward pass, and data movement does not": (
        """
        for _ in range(2):
            x = x.float()
            guess = net(x)
            error = guess - y
            penalty = sum(p.square().sum() for p in net.parameters())
            total = error.square().mean() + penalty
            shown = total.detach()
            total.backward()
            opt.step()
        """,
        "forward:11-14 backward:16 step:17",
    ),
    "a with block moves as one, and a schedule counts only inside the loop": (
        """
        each, seldom = (torch.optim.lr_scheduler.StepLR(opt, 1) for _ in "ab")
        for _ in range(2):
            for _ in range(2):
                with torch.autocast("cpu", enabled=False):
                    loss = mse(net(x), y)
                loss.backward()
                opt.step()
                each.step()
                with torch.no_grad():
                    print(mse(net(x), y))
            seldom.step()
        """,
        "forward:12-13 backward:14 step:15 schedule:16",
    ),
    "accumulation": (ACCUMULATING, "forward:10-11 backward:12 clip+step+zero_grad:13-16"),
    "a step function": (
        """
        def train():
            opt.zero_grad()  # buglab: skip
            loss = mse(net(x), y)
            loss.backward()
            opt.step()
            return loss.item()
        print([train() for _ in range(2)])
        """,
        "forward:11 backward:12 step:13",
    ),
    "a closure": (
        """
        opt = torch.optim.LBFGS(net.parameters(), max_iter=2)
        def closure():
            opt.zero_grad()
            loss = mse(net(x), y)
            loss.backward()
            return loss
        for _ in range(2):
            opt.step(closure)
        """,
        "zero_grad:11 forward:12 backward:13",
    ),
    "descent by hand": (
        """
        w, b = torch.ones(4, 1, requires_grad=True), torch.ones(1, requires_grad=True)
        for _ in range(4):  # with no optimizer
            guess = x @ w + b
            loss = (guess - y).square().mean()
            loss.backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
                b -= 0.1 * b.grad
            w.grad = None
            b.grad = None
        """,
        "forward:11-12 backward:13 step:14-16 zero_grad:17-18",
    ),
    "a model that is a plain function": (
        """
        weights = [torch.ones(4, 1, requires_grad=True)]
        predict = lambda rows: rows @ weights[0]
        for _ in range(4):  # with no optimizer
            rows = x[:8]
            loss = predict(rows).square().mean()
            loss.backward()
            for p in weights:
                p.data -= 0.1 * p.grad
        """,
        "forward:13 backward:14 step:15-16",
    ),
    "the busier of two loops": (
        """
        for _ in range(1):
            mse(net(x), y).backward()
            opt.step()
        for _ in range(3):
            mse(net(x), y).backward()
            opt.step()
        """,
        "forward+backward:13 step:14",
    ),
}


def told(block):
    ends = (dict.fromkeys((unit.lines[0], unit.lines[-1])) for unit in block.units)
    spans = ("-".join(map(str, each)) for each in ends)
    return " ".join(f"{unit.name}:{span}" for unit, span in zip(block.units, spans, strict=True))


@pytest.mark.parametrize("case", LOOPS)
def test_the_statements_that_move(case, script, block_of):
    loop, expected = LOOPS[case]
    assert told(block_of(script(loop))) == expected


def test_line_numbers_can_choose_an_inner_block(script, block_of):
    assert told(block_of(script(ACCUMULATING), "14", "16")) == "clip:14 zero_grad:16"


@pytest.mark.parametrize(
    ("chosen", "fault"), [(("forward", "clp"), "no statement 'clp'"), (("10", "11"), "needs two")]
)
def test_a_bad_choice_lists_the_statements(chosen, fault, script, block_of):
    with pytest.raises(UsageError, match=rf"(?s){fault}.*backward +train.py:12 +loss.backward"):
        block_of(script(ACCUMULATING), *chosen)


def test_the_parts_of_the_step_in_another_block_are_named(script, block_of):
    nested = script("""
    for _ in range(2):
        opt.zero_grad()
        with torch.set_grad_enabled(True):
            loss = mse(net(x), y)
            if net.training:
                loss.backward()
                opt.step()
    """)
    assert block_of(nested).outside == ("`zero_grad` (train.py:10)", "`forward` (train.py:12)")
    assert block_of(script(ACCUMULATING)).outside == ()


def test_a_step_that_is_one_statement_cannot_be_judged(script, block_of):
    with pytest.raises(CannotJudge, match="nothing to reorder"):
        block_of(script("for _ in range(2):\n    mse(net(x), y).backward() or opt.step()\n"))


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in 'ab': opt.zero_grad(); é = 'ü'; mse(net(x), y).backward(); opt.step();  # end",
        "for _ in 'ab':\r\n\topt.zero_grad(); é = '''a\r\n b'''\r\n\t# why"
        "\r\n\twith open(__file__):\r\n\t\tmse(net(x),\r\n y).backward()  # how"
        "\r\n\r\n\topt.step()\r\n",
    ],
)
def test_each_order_permutes_the_statements_and_nothing_else(loop, script, block_of):
    path = script("")
    path.write_bytes(path.read_bytes() + loop.encode())
    layout = Layout(block_of(path))
    for order in itertools.permutations(range(3)):
        expected, written = ast.parse(path.read_bytes()), layout.write(order)
        body = expected.body[-1].body
        body[0], body[2], body[3] = ((body[0], body[2], body[3])[index] for index in order)
        found = ast.parse(written.data)
        assert ast.dump(found) == ast.dump(expected)
        assert written.witnesses == tuple(found.body[-1].body[slot].lineno for slot in (0, 2, 3))


def test_a_notebook_stays_a_notebook(script, block_of, tmp_path):
    loop = "%matplotlib inline\nfor _ in 'ab':\n    mse(net(x), y).backward()\n    opt.step()"
    cells = [{"cell_type": "code", "source": text} for text in (script("").read_text(), loop)]
    path = tmp_path / "train.ipynb"
    path.write_text(json.dumps({"nbformat": 4, "cells": cells}))
    block = block_of(path)
    assert told(block) == "forward+backward:3 step:4"
    source = json.loads(Layout(block).write((1, 0)).data)["cells"][1]["source"]
    lines = loop.split("\n")
    assert "".join(source).split("\n") == [*lines[:2], lines[3], lines[2]]
