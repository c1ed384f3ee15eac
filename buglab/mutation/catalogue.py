"""Every mutant that buglab knows, by name."""

from enum import StrEnum

from buglab.mutation.mutant import Entry, Group
from buglab.mutation.operators import (
    checkpoints,
    conversion,
    data,
    gradients,
    loss,
    memory,
    metrics,
    mixed_precision,
    model,
    modes,
    optimizer,
    ranks,
    reductions,
    seeding,
)


class Family(StrEnum):
    """The headings under which the report lists the mistakes, in its order."""

    GRADIENTS = "Gradients"
    SCHEDULE = "Learning rate and optimizer"
    MODES = "Train and eval mode"
    MEMORY = "Memory"
    PRECISION = "Mixed precision"
    MODEL = "The model"
    LOSS = "Loss and labels"
    DATA = "Data and seeds"
    METRICS = "Metrics and logging"
    CHECKPOINTS = "Checkpoints and model copies"
    RANKS = "Several processes"


FOR_RANKS = (*ranks.WRAPPERS, *ranks.GUARDS, *ranks.DATA, *reductions.ENTRIES)
# Results and shards follow this order within each group, so add new topics at the end.
_TOPICS = (
    (Family.MODEL, model.REGISTRATION + model.FORWARD_CALL),
    (Family.DATA, data.DATASET + data.DATALOADER + seeding.ENTRIES),
    (Family.LOSS, loss.ENTRIES),
    (Family.METRICS, metrics.AVERAGES + metrics.LOGGING),
    (Family.SCHEDULE, optimizer.SETTINGS),
    (Family.MODEL, conversion.ENTRIES),
    (Family.GRADIENTS, gradients.ZERO_GRAD + gradients.CLIPPING),
    (Family.SCHEDULE, optimizer.SCHEDULING),
    (Family.MODES, modes.ENTRIES),
    (Family.MEMORY, memory.NO_GRAD + memory.RETAINED_LOSSES),
    (Family.PRECISION, mixed_precision.ENTRIES),
    (Family.GRADIENTS, gradients.ACCUMULATION),
    (Family.SCHEDULE, optimizer.LIFETIME),
    (Family.MODEL, model.LAYERS),
    (Family.CHECKPOINTS, checkpoints.CHECKPOINTS + checkpoints.MODEL_COPIES),
    (Family.RANKS, FOR_RANKS),
)

CATALOGUE: dict[str, Entry] = {
    e.name: e for group in Group for _, entries in _TOPICS for e in entries if e.group == group
}
FAMILY_OF = {e.name: family for family, entries in _TOPICS for e in entries}
