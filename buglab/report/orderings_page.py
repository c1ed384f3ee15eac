"""The page on which a reader reorders a step's lines, and sees what that order did."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from buglab.comparison import Shown
from buglab.lab.measures import TRAINING
from buglab.lab.results import Change
from buglab.orderings import results as sentences
from buglab.orderings.results import Behaviour, LoopOrderings, Orderings, OrderRun, Statement
from buglab.report.charts import CURVES, LOSS_WITH_MEANS, Chart, Charts
from buglab.report.html import render_page
from buglab.report.printable import printable

_ROW, _NODE_HEIGHT, _LANE = 50, 28, 22
_CHARACTER = 7.6  # of the nodes' monospaced font
_CURVES = ("validation_loss", "loss", "grad_norm", "weight_distance", "lr")
_MOST_CHARTS = 4
_MOST_ROWS = 200
_TALLY = {
    "equivalent": "equivalent: no change",
    "dormant": "dormant: no change in this loop",
    "unseen": "silent, looks normal or better",
    "silent": "silent, looks worse or broken",
    "warning": "warning",
    "inconclusive": "inconclusive",
    "crash": "crash",
}


@dataclass
class Edge:
    rule: int
    text: str
    path: str
    span: str = ""  # for "not between": the stretch that the statement must stay out of
    cross: tuple[float, float] | None = None


@dataclass
class Graph:
    """A column of statements, with “before” arrows on the left and “not between” on the right."""

    left: float
    node_width: float
    width: float
    height: float
    node_height: float = _NODE_HEIGHT
    nodes: list[tuple[str, float, bool]] = field(default_factory=list)  # name, middle, is fixed
    edges: list[Edge] = field(default_factory=list)


def graph_of(loop: LoopOrderings) -> Graph:
    everything = [*loop.statements, *loop.fixed]
    named = {index for rule in loop.rules for index in rule.statements}
    indices = [everything.index(statement) for _, statement in loop.as_written()]
    shown = [index for index in indices if index < len(loop.statements) or index in named]
    row = {index: number for number, index in enumerate(shown)}
    y = {index: 2 + _NODE_HEIGHT / 2 + _ROW * number for index, number in row.items()}

    jumps = [
        abs(row[r.statements[1]] - row[r.statements[0]]) for r in loop.rules if r.form == "before"
    ]
    left = 2 + 14 * max((jump for jump in jumps if jump > 1), default=0)
    node_width = max(96, 24 + _CHARACTER * max(len(everything[index].name) for index in shown))
    right = lane = left + node_width
    graph = Graph(left, node_width, right + 2, max(y.values()) + _NODE_HEIGHT / 2 + 2)
    graph.nodes = [(everything[i].name, y[i], i >= len(loop.statements)) for i in shown]
    for number, rule in enumerate(loop.rules):
        a, b, *_ = (y[index] for index in rule.statements)
        if rule.form != "before":
            top, bottom = sorted(y[index] for index in rule.statements[1:])
            lane, middle = lane + 2 * _LANE, (top + bottom) / 2
            span = f"M{right + 3},{top} H{lane - _LANE} V{bottom} H{right + 3}"
            path = f"M{right},{a - 5} H{lane} V{middle} H{lane - _LANE}"
            graph.edges.append(Edge(number, rule.text, path, span, (lane - _LANE, middle)))
            graph.width = lane + 2
        elif b - a == _ROW:
            path = f"M{left + node_width / 2},{a + _NODE_HEIGHT / 2} V{b - _NODE_HEIGHT / 2 - 1}"
            graph.edges.append(Edge(number, rule.text, path))
        else:
            bulge = left - 18 * abs(b - a) / _ROW
            path = f"M{left},{a + 4} C{bulge},{a + 4} {bulge},{b - 4} {left - 1},{b - 4}"
            graph.edges.append(Edge(number, rule.text, path))
    return graph


@dataclass
class _Section:
    id: str
    loop: LoopOrderings
    rows: list[tuple[int | None, Statement]]  # as written; one that stays in place has no index
    tally: list[tuple[str, str, int]]  # tone, words, orders
    curves: list[str]  # their titles
    graph: Graph
    data: dict[str, Any]  # for `orderings/reorder.js`


def render_orderings(results: Orderings) -> str:
    charts = Charts()
    loops = enumerate(results.loops.values(), 1)
    sections = [_section(f"loop-{number}", loop, charts) for number, loop in loops]
    return render_page(
        "orderings/page.html",
        charts,
        results=results,
        sections=sections,
        sentences=sentences,
        tone=_tone,
        most_rows=_MOST_ROWS,
    )


def _section(id: str, loop: LoopOrderings, charts: Charts) -> _Section:
    drawn = {name for run in loop.runs for name in run.curves}
    curves = [name for name in _CURVES if name in drawn][:_MOST_CHARTS]
    tones = Counter[str]()
    for behaviour in loop.classes:
        tones[_tone(behaviour)] += behaviour.orders
    tally = [(tone, words, tones[tone]) for tone, words in _TALLY.items() if tones[tone]]
    data = _data(loop, curves, charts)
    titles = [LOSS_WITH_MEANS if _shows_means(name, loop) else CURVES[name] for name in curves]
    return _Section(id, loop, loop.as_written(), tally, titles, graph_of(loop), data)


def _data(loop: LoopOrderings, curves: list[str], charts: Charts) -> dict[str, Any]:
    made: dict[tuple[str, int | None, int | None], int] = {}
    listed: list[Chart | None] = []

    def chart(name: str, run: OrderRun) -> int:
        mark = run.change.step if run.change else None
        if (key := (name, run.curves.get(name), mark)) not in made:
            reference, own = (
                [{name: loop.series[side[name]]}] if name in side else []
                for side in (loop.reference_curves, run.curves)
            )
            made[key] = len(listed)
            means = (loop.final_loss, run.final_loss) if _shows_means(name, loop) else ()
            sides = "as written", "this order"
            listed.append(charts.overlay(name, reference, own, mark, sides, means))
        return made[key]

    runs = {
        "".join(map(str, run.order[: run.prefix])): {
            "order": run.order,
            "behaviour": run.behaviour,
            "charts": [chart(name, run) for name in curves],
            "sentence": run.sentence,
            "change": _describe(run.change),
            "raisedIn": printable(run.raised_in),
        }
        for run in loop.runs
    }
    return {
        "names": [statement.name for statement in loop.statements],
        "fixed": [statement.position for statement in loop.fixed],
        "rules": [rule.statements for rule in loop.rules],
        "runs": runs,
        "charts": [each and [each.number, each.description] for each in listed],
        "classes": [
            {
                "tone": _tone(behaviour),
                "label": sentences.label(behaviour),
                "output": printable("\n".join([behaviour.error, *behaviour.warnings]).strip()),
                "orders": behaviour.orders,
                "mutants": behaviour.mutants,
            }
            for behaviour in loop.classes
        ],
    }


def _shows_means(curve: str, loop: LoopOrderings) -> bool:
    return curve == "loss" and loop.metric == TRAINING


def _tone(behaviour: Behaviour) -> str:
    return "unseen" if behaviour.looks in ("normal", "better") else behaviour.verdict


def _describe(change: Change | None) -> str:
    if change is None:
        return ""
    values = "" if change.shown is Shown.DIGESTS else f" is {change.mutant}, not {change.reference}"
    return printable(f"First difference, at update {change.step:,}: {change.detail}{values}.")
