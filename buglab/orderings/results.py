"""What `buglab orderings` found, as `orderings.json` stores it and in sentences.

Other programs read these fields, so none may be renamed. An order is a list of indices into its
loop's `statements`, so the order as written is 0, 1, 2 and so on.
"""

import dataclasses
import json
from dataclasses import dataclass, field

from buglab.analysis.wording import count, extent
from buglab.lab.results import Change, Experiment, Measures, Series
from buglab.lab.sentences import final_loss_clause

FORMAT = 1
VERDICTS = ("equivalent", "dormant", "silent", "warning", "inconclusive", "crash")
VALID = ("equivalent", "dormant")  # nothing changed


@dataclass
class Statement:
    name: str  # its roles, numbered where several statements have the same
    line: int  # in a notebook, the line in the cell
    code: str
    # For one that stays in place: how many of those that move come before it.
    position: int | None = None
    idle: str = ""  # why it does nothing in this loop, as observed


@dataclass
class Behaviour:
    """A class of orders with the same weights, metrics, warnings and exception."""

    verdict: str
    orders: int = 0
    example: list[int] = field(default_factory=list)  # the fewest moves from the written order
    example_moves: str = ""
    mutants: list[str] = field(default_factory=list)  # those that behave in the same way
    sentence: str = ""
    looks: str | None = None
    updates: int = 0
    final_loss: float | None = None  # of the loop's `metric`
    error: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass
class OrderRun:
    """One run. It stands for every order that starts with its first `prefix` statements."""

    order: list[int]
    prefix: int
    behaviour: int
    curves: dict[str, int]  # indices into the loop's `series`
    change: Change | None = None  # the first
    raised_in: str = ""  # the source line
    sentence: str = ""  # with this run's losses; the behaviour's sentence has its example's
    final_loss: float | None = None


@dataclass
class Rule:
    form: str  # "before": a, b. "not between": a, b, c.
    # Indices into `statements`, which go on into `fixed`.
    statements: list[int]
    text: str
    broken_by: int  # orders
    alone: dict[str, int]  # the verdicts of the orders that break no other rule
    example: list[int]  # of those, the fewest moves from the written order


@dataclass
class LoopOrderings:
    loop: str
    precision: str
    file: str
    cell: int | None
    statements: list[Statement]
    fixed: list[Statement]
    orders: int
    run: int
    inferred: int
    counts: dict[str, int]
    classes: list[Behaviour]
    rules: list[Rule]
    mispredicted: int | None  # orders whose validity the rules get wrong; None if none is valid
    updates: int  # of the reference
    evaluations: int
    metric: str
    final_loss: float | None
    notes: list[str]
    reference_curves: dict[str, int]
    runs: list[OrderRun]
    series: list[Series]

    @property
    def valid(self) -> int:
        return sum(self.counts[verdict] for verdict in VALID)

    def as_written(self) -> list[tuple[int | None, Statement]]:
        """From the top. One that moves comes with its index."""
        rows: list[tuple[int | None, Statement]] = list(enumerate(self.statements))
        for statement in reversed(self.fixed):
            rows.insert(statement.position or 0, (None, statement))
        return rows


@dataclass
class Orderings:
    format: int = FORMAT
    orders: int = 0
    run: int = 0
    inferred: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    command: str = ""
    seconds: float = 0.0
    environment: dict[str, str] = field(default_factory=dict)
    loops: dict[str, LoopOrderings] = field(default_factory=dict)

    def add(self, loop: LoopOrderings) -> None:
        self.loops[loop.loop] = loop
        self.orders += loop.orders
        self.run += loop.run
        self.inferred += loop.inferred
        for verdict, number in loop.counts.items():
            self.counts[verdict] += number

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), allow_nan=False, separators=(",", ":"))


def behaviour_sentence(
    behaviour: Behaviour, own: Measures, experiment: Experiment, why_dormant: str
) -> str:
    reference = experiment.references[0].measures
    seen = extent(own.steps, own.evaluations)
    if behaviour.verdict == "crash":
        when = f"after {count(own.steps, 'update')}" if own.steps else "before the first update"
        return f"Stops {when}."
    if behaviour.verdict == "equivalent":
        return f"Nothing changed in {seen}: the weights are bit-identical."
    if behaviour.verdict == "dormant":
        return (
            f"Nothing changed in {seen}, but this loop cannot show a mistake here: {why_dormant}."
        )
    if behaviour.verdict == "inconclusive":
        return "The loop as written varies too much between runs to tell."
    opening = "No error and no warning." if behaviour.verdict == "silent" else "It warns."
    if own.weights_digest and own.weights_digest == reference.weights_digest:
        return f"{opening} The final weights are bit-identical."
    return f"{opening} The {final_loss_clause(experiment.metric, own, reference)}."


def label(behaviour: Behaviour) -> str:
    looks = {"broken": "broken", None: ""}.get(behaviour.looks, f"looks {behaviour.looks}")
    return ", ".join(filter(None, (behaviour.verdict, looks)))


def counts_sentence(counts: dict[str, int]) -> str:
    return ", ".join(f"{counts[v]:,} {v}" for v in VERDICTS if counts.get(v))


def coverage_sentence(loop: LoopOrderings) -> str:
    inferred = (f", and inferred {loop.inferred:,} more that begin like one which crashed") * bool(
        loop.inferred
    )
    seen = extent(loop.updates, loop.evaluations)
    return f"buglab ran {count(loop.run, 'order')}{inferred}. As written, the loop makes {seen}."


def prediction_sentence(loop: LoopOrderings) -> str:
    if loop.mispredicted is None:
        return "No order could be shown to be valid, so there are no rules."
    if loop.valid == loop.orders:
        return "Every order is valid here, so no rule is needed."
    if loop.mispredicted:
        return (
            f"No “before” or “not between” rules fit exactly: {loop.mispredicted:,} of "
            f"the {loop.orders:,} orders obey all of these, yet are not valid."
        )
    rules = (
        "This rule predicts" if len(loop.rules) == 1 else f"These {len(loop.rules)} rules predict"
    )
    return f"{rules}, for each of the {loop.orders:,} orders, whether it is valid."
