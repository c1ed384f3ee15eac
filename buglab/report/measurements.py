"""The table of what was counted and measured on both sides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from buglab.analysis.wording import figure, size_in_bytes
from buglab.lab.results import Measures
from buglab.lab.sentences import share_apart

_whole = "{:,}".format
_LINES: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("steps", "Updates", _whole),
    ("evaluations", "Evaluations", _whole),
    ("final_loss", "Final loss", lambda value: figure(value, 4)),
    ("largest_grad_norm", "Largest gradient norm at an update", figure),
    ("steps_without_gradient", "Updates with no gradient", _whole),
    ("steps_clip_bound", "Updates clipped", _whole),
    ("first_lr", "First learning rate", lambda value: figure(value, 4)),
    ("lr_sum", "Summed learning rate", figure),
    ("lr_turns", "Turns of the rate from falling to rising", _whole),
    ("skipped_steps", "Updates skipped by the scaler", _whole),
    ("final_loss_scale", "Final loss scale", figure),
    ("most_kept_steps", "Earlier steps' graphs alive at once", _whole),
    ("evaluation_graphs", "Graphs built in evaluation", _whole),
    ("most_evaluation_graphs", "Evaluation graphs alive at once", _whole),
    ("peak_training_bytes", "Peak memory in training", size_in_bytes),
    ("peak_evaluation_bytes", "Peak memory in evaluation", size_in_bytes),
    ("host_syncs", "Values read from tensors (host syncs)", _whole),
    ("main_process_batches", "Batches loaded in the main process", _whole),
    ("replica_distance", "Distance between replicas at the end", share_apart),
    ("weights_digest", "Digest of the final weights", str),
)
_ALWAYS = {"steps", "evaluations", "final_loss"}


@dataclass(frozen=True)
class Measurement:
    name: str
    reference: str
    mutant: str


def measurements(reference: Measures, mutant: Measures) -> list[Measurement]:
    """Those that differ, after the few that say how much was seen."""
    lines = []
    for field, name, shown in _LINES:
        values = getattr(reference, field), getattr(mutant, field)
        old, new = ("none" if value in (None, "") else shown(value) for value in values)
        if old != new or field in _ALWAYS:
            lines.append(Measurement(name, old, new))
    times = (f"{side.seconds:.2f} s" for side in (reference, mutant))
    return [*lines, Measurement("Time (decides nothing)", *times)]
