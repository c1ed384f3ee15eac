"""Where each part of the rules' graph goes. `templates/orderings/graph.html` draws it."""

from dataclasses import dataclass, field

from buglab.orderings.results import LoopOrderings

_ROW, _NODE_HEIGHT, _LANE = 50, 28, 22
_CHARACTER = 7.6  # of the nodes' monospaced font


@dataclass
class Edge:
    rule: int
    text: str
    path: str
    span: str = ""  # for "not between": the stretch that the statement must stay out of
    cross: tuple[float, float] | None = None


@dataclass
class Graph:
    """A column of statements as written, with "before" on its left and "not between" right."""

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
