"""Rules for work that has no effect: dropped results, idle layers, and terms lost to rounding."""

from collections.abc import Iterator

from buglab.analysis.run import Run, union
from buglab.analysis.wording import count, figure
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import Backward, Checkpoint, OptimizerBuilt
from buglab.trace.experiments import STALLED

_RESULTS = {
    "features": ("takes columns of the input that nothing else reads", "give them to a layer"),
    "part": ("splits a tensor into parts", "use each part"),
    "argument": ("takes a tensor as an argument", "use the argument"),
    "layer": ("runs a layer that has weights", "pass its output on"),
    "buffer": ("uses a buffer of the model that no other line uses", "pass its result on"),
    "term": ("computes a number with a graph", "add it to the loss"),
    "discarded": ("returns a new tensor and changes nothing in place", "assign the result"),
}


@rule(
    "result-unused",
    severity=Severity.WARNING,
    what="a value is computed on every update, and never used",
    why="Features, a layer's output or a loss term that nothing reads have no effect on training. "
    "Most of torch's functions return a new tensor, and leave their argument as it was.",
    fix="use the result, or delete the line",
    explains=("parameter-without-gradient",),
)
def result_unused(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("result-unused"):
        (does, fix), variable = _RESULTS[each.names["kind"]], each.names["variable"]
        fate = "nothing takes its result"
        if variable:
            fate = f"`{variable}` is never read"
        seen = f"this line {does}; {fate}"
        yield Sighting(each.stack, seen, f"{fix}, or delete it", each.related)


@rule(
    "layer-never-called",
    severity=Severity.WARNING,
    what="a layer is built and optimized, and no code calls it",
    why="Assigning a layer in `__init__` only registers its weights. It takes part once `forward` "
    "calls it.",
    fix="call the layer in forward, or delete it",
)
def layer_never_called(run: Run) -> Iterator[Sighting | Remark]:
    idle = union(built.params for built in run.of(OptimizerBuilt))
    idle &= ~union(backward.reached for backward in run.of(Backward))
    idle &= ~union(load.params for load in run.of(Checkpoint))  # it may be there to match a file
    still_idle = sum(cohort.tensors for cohort in run.trace.cohorts_in(idle))
    for each in run.evidence_for("layer-never-called"):
        if still_idle >= each.numbers["idle"]:
            seen = f"no method of {each.names['model']} uses `self.{each.names['layer']}`, and it "
            seen += f"got no gradient in {count(run.trace.steps, 'update')}"
            # A second head is not missing from the path to the output, and may serve another task.
            yield Sighting(each.stack, seen).only_noted_if(each.numbers.get("is_head"))


@rule(
    "separate-draws",
    severity=Severity.WARNING,
    what="inputs and targets are reordered, flipped or cropped by separate random draws",
    why="Each input is then paired with a target that belongs to another row, or another view.",
    fix="draw once, and apply that draw to both",
)
def separate_draws(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("separate-draws"):
        operator = each.names["operator"]
        seen = f"this `{operator}` picks only targets, and another of the same size only inputs"
        if operator == "slice":
            seen = (
                "the crops of the targets and of the inputs were offset differently in two batches"
            )
        elif operator == "dataset":
            seen = "when one row was read again and again, its target was flipped or turned while "
            seen += "its input stayed as it was, and the other way round"
        elif not operator.startswith("rand"):
            seen = (
                f"`{operator}` ran on more targets than inputs in one batch, and fewer in another"
            )
        yield Sighting(each.stack, seen, related=each.related)


@rule(
    STALLED,
    severity=Severity.WARNING,
    what="a running total or average stalls in half precision",
    why="bfloat16 keeps 8 significant bits, and float16 keeps 11. A term that is small beside the "
    "running value is rounded away.",
    fix="keep the running value in float32",
)
def running_value_stalls(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for(STALLED):
        numbers, dtype = each.numbers, each.names["dtype"]
        if "decay" in numbers:
            seen = f"in {dtype}, a decay of {figure(numbers['decay'], 6)} rounds every value back "
            yield Sighting(each.stack, seen + "to itself, so the average forgets nothing")
        elif numbers and "kept" not in numbers:
            seen = f"in a second run, small changes were lost to rounding in {dtype}, until the "
            seen += f"values differed by {numbers['gap']:.0%} from a float32 copy"
            yield Sighting(each.stack, seen)
        elif numbers:
            seen = f"in a second run, {count(int(numbers['lost']), 'addition')} left the {dtype} "
            seen += f"total unchanged; it stood at {figure(numbers['kept'])}, and in float32 at "
            yield Sighting(each.stack, seen + figure(numbers["exact"]))
