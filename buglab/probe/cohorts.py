"""Merging parameters that no event told apart into cohorts, which keeps a trace small."""

from collections.abc import Sequence

from buglab.probe.parameters import TrackedParameter
from buglab.probe.tensors import dtype_name
from buglab.trace.model import Cohort, Trace

_PARAMETER_SETS = (
    "params",
    "reached",
    "held",
    "with_gradient",
    "edited",
    "decayed",
    "decayed_vectors",
    "replaced",
    "moved",
    "ran_with_grad",
    "ran_in_train_mode",
)


def group_into_cohorts(
    trace: Trace, parameters: Sequence[TrackedParameter], *, list_members: bool
) -> None:
    """Rewrites every set in the trace, from one bit per parameter to one bit per cohort."""
    records = (trace, *trace.models, *trace.events)
    sets_of = {
        kind: [name for name in _PARAMETER_SETS if hasattr(kind, name)]
        for kind in set(map(type, records))
    }
    slots = [(record, name) for record in records for name in sets_of[type(record)]]
    masks = {getattr(record, name) for record, name in slots}
    in_modules = sum(tracked.bit for tracked in parameters if tracked.in_module)
    groups = [sum(tracked.bit for tracked in parameters)]
    for mask in (*masks, in_modules):
        groups = [part for group in groups for part in (group & mask, group & ~mask) if part]
    groups.sort(key=lambda group: group & -group)

    trace.cohorts = [_describe(group, parameters, list_members) for group in groups]
    renumbered = {
        mask: sum(1 << number for number, group in enumerate(groups) if group & mask)
        for mask in masks
    }
    for record, name in slots:
        setattr(record, name, renumbered[getattr(record, name)])


def _describe(group: int, parameters: Sequence[TrackedParameter], list_members: bool) -> Cohort:
    members = []
    while group:
        members.append(parameters[(group & -group).bit_length() - 1])
        group &= group - 1
    first = members[0]
    values = sum(tracked.values for tracked in members)
    dtypes = tuple(sorted({dtype_name(tracked.dtype) for tracked in members}))
    listed = tuple((each.name, each.values, each.decay) for each in members if list_members)
    return Cohort(len(members), values, first.name, first.built_at, first.in_module, dtypes, listed)
