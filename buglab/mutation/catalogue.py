"""Every mutant that buglab knows, by name."""

from buglab.mutation.entry import Entry
from buglab.mutation.operators import (
    clearing,
    clipping,
    conversion,
    guards,
    losses,
    modes,
    scaling,
    scheduling,
)

_FAMILIES = (conversion, clearing, clipping, scheduling, modes, guards, losses, scaling)

CATALOGUE: dict[str, Entry] = {
    entry.name: entry
    for group in ("core", "control", "further")
    for family in _FAMILIES
    for entry in family.ENTRIES
    if entry.group == group
}
