"""A row of results, joined to the runs that it was judged against."""

from collections.abc import Iterable
from dataclasses import dataclass

from buglab.analysis.compare import Cause
from buglab.lab.results import Experiment, Observation, Results, Row

Setting = tuple[str, str, str]


def setting_of(item: Row | Experiment) -> Setting:
    return item.loop, item.device, item.precision


@dataclass(frozen=True)
class Case:
    row: Row
    experiment: Experiment

    @property
    def references(self) -> list[Observation]:
        return [self.row.reference] if self.row.reference else self.experiment.references

    @property
    def reference(self) -> Observation:
        return self.references[0] if self.references else Observation()

    @property
    def mutant(self) -> Observation:
        return self.row.runs[0] if self.row.runs else Observation()

    @property
    def causes(self) -> set[Cause]:
        return {change.cause for change in self.row.changes}

    @property
    def where(self) -> str:
        return " ".join(filter(None, setting_of(self.row)))


def cases_of(results: Results) -> list[Case]:
    """The rows that were run."""
    experiments = {setting_of(experiment): experiment for experiment in results.experiments}
    return [
        Case(row, experiments.get(setting_of(row)) or Experiment(*setting_of(row), built_in=False))
        for row in results.results
        if row.verdict != "skipped"
    ]


def listed(words: Iterable[str]) -> str:
    """As in "a, b and c", without repeats."""
    *most, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(most)} and {last}" if most else last
