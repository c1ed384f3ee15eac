"""Which mutants a run covers: `--only`, and `--shard`."""

import re
from collections.abc import Iterable, Sequence

from buglab.errors import UsageError, unknown_name
from buglab.lab.results import MOST_SHARDS
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.mutant import Mutant


def check_early(only: Sequence[str]) -> None:
    """Before any training. A site's suffix can be checked only once the reference has run."""
    for name in only:
        if not could_name_a_mutant(name):
            raise unknown_name("mutant", name, CATALOGUE)


def could_name_a_mutant(name: str) -> bool:
    return any(re.match(rf"{known}($|[^a-z-]|--)", name) for known in CATALOGUE)


def check_all_found(only: Sequence[str], mutants: Iterable[Mutant]) -> None:
    names = {name for mutant in mutants for name in (mutant.name, mutant.entry.name)}
    for name in only:
        if name not in names:
            raise unknown_name("mutant", name, sorted(names))


def chosen(mutants: Sequence[Mutant], only: Sequence[str]) -> list[Mutant]:
    return [m for m in mutants if not only or m.name in only or m.entry.name in only]


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise UsageError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(found[1]), int(found[2])


def in_shard(mutants: Sequence[Mutant], shard: tuple[int, int] | None, offset: int) -> list[Mutant]:
    """Dealt out in turn, those that run first, so that each shard gets a like share of the work."""
    if shard is None:
        return list(mutants)
    dealt = sorted(mutants, key=lambda mutant: bool(mutant.not_applicable))
    mine = {m.name for turn, m in enumerate(dealt, offset) if turn % shard[1] == shard[0] - 1}
    return [mutant for mutant in mutants if mutant.name in mine]
