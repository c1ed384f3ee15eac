"""The map of when a mistake bites: one loop under each optimizer, with and without its clip."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from buglab.analysis.wording import count, figure
from buglab.lab.claims.cases import listed, setting_of
from buglab.lab.results import Experiment, Observation, Results, Row, Trait
from buglab.mutation.entry import Group


class Bite(StrEnum):
    HIDDEN = "hidden"
    HURTS = "hurts"
    LOUD = "loud"
    NONE = "no effect"
    UNKNOWN = "inconclusive"


MEANINGS = {
    Bite.HIDDEN: "silent, and the loss looks normal or better",
    Bite.HURTS: "silent, and the loss is worse",
    Bite.LOUD: "it raises, warns or visibly breaks",
    Bite.NONE: "nothing changes",
}


@dataclass(frozen=True)
class Cell:
    row: Row

    @property
    def bite(self) -> Bite:
        if self.row.verdict in ("crash", "warning") or self.row.looks == "broken":
            return Bite.LOUD
        if self.row.verdict in ("equivalent", "dormant"):
            return Bite.NONE
        if self.row.looks is None:
            return Bite.UNKNOWN
        return Bite.HURTS if self.row.looks == "worse" else Bite.HIDDEN

    @property
    def detail(self) -> str:
        row = self.row
        if row.verdict not in ("silent", "warning"):
            return row.verdict
        seeds = count(len(row.runs), "seed")
        return f"{row.looks or row.verdict}: {_final_losses(row.runs)} ({seeds})"


@dataclass(frozen=True)
class Column:
    experiment: Experiment

    @property
    def heading(self) -> str:
        traits = self.experiment.traits or []
        sgd = "SGD with momentum" if Trait.MOMENTUM in traits else "SGD"
        optimizer = "Adam" if Trait.ADAPTIVE in traits else sgd
        return f"{optimizer}, {'clipped' if Trait.CLIP in traits else 'no clip'}"

    @property
    def correct(self) -> str:
        runs = self.experiment.references
        return f"{_final_losses(runs)} ({count(len(runs), 'seed')})"


@dataclass(frozen=True)
class ConditionsMap:
    loop: str
    metric: str
    columns: list[Column]
    mistakes: dict[str, list[Cell]]

    @property
    def sentence(self) -> str:
        # That a misplaced clip does nothing where there is no clip is no news.
        varying = [
            name
            for name, cells in self.mistakes.items()
            if len({cell.bite for cell in cells} - {Bite.NONE}) > 1
        ]
        mistakes = count(len(self.mistakes), "core mistake")
        if not varying:
            return f"Of {mistakes}, each shows in the same way wherever it has an effect."
        return (
            f"For {len(varying)} of {mistakes}, these decide whether it hides, hurts or is loud: "
            f"{listed(varying)}."
        )

    @property
    def left_out(self) -> bool:
        return any(
            column.experiment.left_out for column in self.columns if column.experiment.variant_of
        )


def conditions_map(results: Results) -> ConditionsMap | None:
    """Of the first loop that ran under several conditions, with the mistakes that ran in each."""
    families: dict[tuple[str, str, str], dict[str, Column]] = defaultdict(dict)
    for each in results.experiments:
        if each.traits is not None:
            family = families[each.variant_of or each.loop, each.device, each.precision]
            family.setdefault(Column(each).heading, Column(each))
    for (loop, _, _), family in families.items():
        columns = [family[heading] for heading in sorted(family)]
        if len(columns) > 1 and (mistakes := _in_every_column(results, columns)):
            return ConditionsMap(loop, columns[0].experiment.metric, columns, mistakes)
    return None


def _in_every_column(results: Results, columns: Sequence[Column]) -> dict[str, list[Cell]]:
    mistakes: dict[str, list[Cell]] = defaultdict(list)
    for column in columns:
        for row in results.results:
            is_here = setting_of(row) == setting_of(column.experiment)
            if is_here and row.group == Group.CORE and row.verdict != "skipped":
                mistakes[row.mutant].append(Cell(row))
    return {name: cells for name, cells in mistakes.items() if len(cells) == len(columns)}


def _final_losses(runs: Sequence[Observation]) -> str:
    measures = [run.measures for run in runs]
    finite = [m.final_loss for m in measures if m.loss_is_finite and m.final_loss is not None]
    ends = [figure(extreme(finite), 3) for extreme in (min, max)] if finite else []
    ends[1:] = ["NaN"] if len(finite) < len(runs) else ends[1:]
    return " to ".join(dict.fromkeys(ends))
