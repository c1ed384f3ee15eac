"""The rows of a check's `updates` and `parameters`, for a team's own assertions."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from buglab.analysis.run import Run
from buglab.trace.events import Forward, OptimizerBuilt, Update


class UpdateRow(NamedTuple):
    step: int
    loss: float | None
    grad_norm: float  # as the optimizer got it
    lr: float | None  # of the highest group
    scale: float | None  # an enabled GradScaler's
    skipped: bool


class ParameterRow(NamedTuple):
    name: str
    model: str | None  # as the script first calls it, such as "self.teacher"
    size: int
    optimizer: str | None  # the class of the last one that was given it
    decay: float
    got_gradients: bool
    moved: bool


def update_rows(run: Run) -> Iterator[UpdateRow]:
    for step in run.steps:
        rate, scale = max(step.lrs, default=None), step.updates[0].scale
        yield UpdateRow(step.number, step.loss, step.grad_norm, rate, scale, step.skipped)


def parameter_rows(run: Run) -> Iterator[ParameterRow]:
    trace, with_gradient = run.trace, run.given_gradients
    for update in run.of(Update):
        with_gradient |= update.with_gradient
    first_calls = {each.model: each for each in reversed(run.of(Forward)) if each.stack}
    for number, cohort in enumerate(trace.cohorts):
        bit = 1 << number
        calls = (call for model, call in first_calls.items() if trace.models[model].params & bit)
        model = next(map(_called_name, calls), None)
        optimizers = (each.name for each in reversed(run.of(OptimizerBuilt)) if each.params & bit)
        optimizer, facts = next(optimizers, None), (with_gradient & bit, trace.moved & bit)
        for name, size, decay in cohort.members:
            yield ParameterRow(name, model, size, optimizer, decay, *map(bool, facts))


def _called_name(call: Forward) -> str | None:
    site = call.stack[-1]
    found = re.match(r"[\w.]+", site.text.encode()[site.column :].decode(errors="ignore"))
    return found and found[0]
