"""The data behind a page's charts. `templates/charts.js` draws them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from buglab.lab.curves import thin
from buglab.lab.results import Boundary, PrintedNumber, Series

CURVES = {
    "validation_loss": "Validation loss",
    "loss": "Training loss",
    "weight_distance": "Weight distance, estimated",
    "grad_norm": "Gradient norm at the update",
    "lr": "Learning rate",
    "memory": "Memory growth",
    "device_memory": "Memory growth on the GPU",
    "host_memory": "Memory growth on the host",
    "evaluation_memory": "Memory during an evaluation",
    "grad_norm_before_clip": "Gradient norm before clipping",
    "loss_gap": "Difference in training loss",
    "loss_scale": "Loss scale",
    "kept_steps": "Autograd graphs kept from earlier steps",
    "replica_distance": "Distance between replicas, relative to the weights' norm",
}
LOSS_WITH_MEANS = "Training loss, and its final mean"
MEMORY_CURVES = ("memory", "device_memory", "host_memory")
# About 3 MB once packed, whatever the number of mutants.
_MOST_POINTS = 700_000


@dataclass(frozen=True)
class Chart:
    number: int  # the template puts it in `data-chart`
    title: str
    description: str  # for a screen reader


class Charts:
    """Collects a page's charts. A curve that several of them show is stored once."""

    def __init__(self) -> None:
        self._series: dict[tuple[tuple[int, ...], tuple[float | None, ...]], int] = {}
        self._bands: dict[tuple[tuple[float | None, ...], ...], list[int]] = {}
        self._boundaries: dict[str, int] = {}
        self._charts: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return len(self._charts) + len(self._boundaries)

    def overlay(
        self,
        curve: str,
        reference: Sequence[Mapping[str, Series]],
        mutant: Sequence[Mapping[str, Series]],
        first_step: int | None = None,
        names: tuple[str, str] = ("reference", "mutant"),
        means: Sequence[float | None] = (),
    ) -> Chart | None:
        """Chart a curve of both sides: a line for the first seed, in a band over all the seeds.

        `means` are each side's mean over the last tenth of the run, to draw if a sentence quotes
        them.
        """
        lines = []
        for role, name, runs in zip(
            ("reference", "mutant"), names, (reference, mutant), strict=True
        ):
            seeds = [run[curve] for run in runs if curve in run and run[curve].x]
            if seeds:
                lines.append((role, name, seeds))
        if not lines:
            return None
        for (_, name, seeds), mean in zip(list(lines), means, strict=False):
            end = seeds[0].x[-1]
            tenth = Series([end - max(end // 10, 1), end], [mean, mean])
            lines.append(("fit", f"{name}, mean", [tenth]))
        if curve == "evaluation_memory":
            return self.add(CURVES[curve], lines, unit="B", x_title="evaluation pass")
        unit = "B" if curve in MEMORY_CURVES else ""
        title = LOSS_WITH_MEANS if means else CURVES.get(curve, curve)
        return self.add(title, lines, first_step=first_step, unit=unit)

    def printed(
        self, number: PrintedNumber, names: tuple[str, str] = ("reference", "mutant")
    ) -> Chart:
        lines = [("reference", names[0], [number.reference]), ("mutant", names[1], [number.mutant])]
        title = f"The number shown as “{number.label}”" if number.label else "The number shown"
        return self.add(title, lines, x_title=number.per)

    def by_rank(self, curve: str, ranks: Sequence[Mapping[str, Series]], title: str) -> list[Chart]:
        """A line for each rank. Empty if none has the curve."""
        lines = [("rank", f"rank {n}", [own.get(curve, Series())]) for n, own in enumerate(ranks)]
        return [self.add(title, lines)] if any(curve in own for own in ranks) else []

    def add(
        self,
        title: str,
        lines: Sequence[tuple[str, str, Sequence[Series]]],
        *,
        first_step: int | None = None,
        unit: str = "",
        x_title: str = "update",
    ) -> Chart:
        """A line is its role (reference, mutant, points, fit or rank), its name and its seeds."""
        drawn = [
            {
                "role": role,
                "name": name,
                "series": self._number(seeds[0]),
                "band": self._band(seeds),
            }
            for role, name, seeds in lines
        ]
        self._charts.append({"lines": drawn, "mark": first_step, "unit": unit, "x": x_title})
        ends = "; ".join(f"{name} {_span(seeds[0])}" for _, name, seeds in lines)
        return Chart(len(self._charts) - 1, title, f"{title}: {ends}")

    def boundary(self, boundary: Boundary) -> int:
        points = [point for point in boundary.points if all(map(math.isfinite, point))]
        text = json.dumps({**vars(boundary), "points": points})
        return self._boundaries.setdefault(text, len(self._boundaries))

    def as_json(self) -> str:
        total = sum(len(x) for x, _ in self._series)
        longest = max(24, _MOST_POINTS // len(self._series)) if total > _MOST_POINTS else total
        series = [_thinned(x, y, longest) for x, y in self._series]
        boundaries = list(map(json.loads, self._boundaries))
        document = {"series": series, "charts": self._charts, "boundaries": boundaries}
        return json.dumps(document, separators=(",", ":"))

    def _band(self, seeds: Sequence[Series]) -> list[int]:
        key = tuple((*series.x, *series.y) for series in seeds)
        if key not in self._bands:
            self._bands[key] = [self._number(edge) for edge in _edges(seeds)]
        return self._bands[key]

    def _number(self, series: Series) -> int:
        return self._series.setdefault((tuple(series.x), tuple(series.y)), len(self._series))


def separation(old: Series, new: Series) -> float:
    """The mean gap between two curves, as a share of the height of their chart."""
    a, b = (
        {x: y for x, y in zip(series.x, series.y, strict=False) if y is not None}
        for series in (old, new)
    )
    gaps = [abs(a[x] - b[x]) for x in a.keys() & b.keys()]
    values = [*a.values(), *b.values()]
    return sum(gaps) / len(gaps) / (max(values) - min(values)) if any(gaps) else 0.0


def _edges(seeds: Sequence[Series]) -> list[Series]:
    """The least and the greatest value over the seeds, which may have been thinned differently."""
    if len(seeds) < 2:
        return []
    columns = [pd.Series(dict(zip(s.x, s.y, strict=False)), dtype=float) for s in seeds]
    table = pd.concat(columns, axis=1).sort_index().interpolate("index", limit_area="inside")
    table = table.reindex(list(dict.fromkeys(seeds[0].x))).dropna(thresh=2)
    steps = table.index.tolist()
    return [Series(steps, edge.tolist()) for edge in (table.min(axis=1), table.max(axis=1))]


def _thinned(x: Sequence[int], y: Sequence[float | None], most: int) -> list[Sequence[Any]]:
    series = thin(
        [(a, math.nan if b is None else b) for a, b in zip(x, y, strict=False)], most=most
    )
    return [series.x, series.y]


def _span(series: Series) -> str:
    ends = [*series.y[:1], *series.y[-1:]]
    return "from " + " to ".join("NaN" if value is None else f"{value:.3g}" for value in ends)
