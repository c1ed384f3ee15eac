"""Every mutant that buglab knows, by name."""

from buglab.mutation.entry import Entry
from buglab.mutation.operators import (
    accumulating,
    averaging,
    best_state,
    broadcasting,
    calling,
    clearing,
    clipping,
    conversion,
    dataset_rows,
    epochs,
    guards,
    hyperparameters,
    layers,
    loading,
    losses,
    modes,
    objectives,
    reporting,
    safeguards,
    scaling,
    scheduling,
    seeding,
    structure,
)

_FAMILIES = (
    conversion,
    clearing,
    clipping,
    scheduling,
    modes,
    guards,
    losses,
    scaling,
    broadcasting,
    structure,
    calling,
    dataset_rows,
    loading,
    seeding,
    objectives,
    averaging,
    reporting,
    hyperparameters,
    safeguards,
    accumulating,
    epochs,
    layers,
    best_state,
)

CATALOGUE: dict[str, Entry] = {
    entry.name: entry
    for group in ("core", "control", "further")
    for family in _FAMILIES
    for entry in family.ENTRIES
    if entry.group == group
}
