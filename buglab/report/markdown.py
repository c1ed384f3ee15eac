"""`summary.md`: the outcome without timings or the machine's paths, fit to commit."""

import re
from collections.abc import Iterable, Iterator

from buglab.analysis.wording import count
from buglab.lab.claims import judge_claims
from buglab.lab.results import VERDICTS, Results
from buglab.report import wording
from buglab.report.conditions import conditions_map
from buglab.report.harms import silent_by_harm
from buglab.report.printable import printable
from buglab.report.shards import missing_shards
from buglab.report.tables import GROUPS, matrix_of
from buglab.report.tally import tally_of
from buglab.suite.score import score_of

# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")
_FOLDERS = re.compile(r"(?<![^\s'\"(=])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


def summary_markdown(results: Results) -> str:
    return "\n\n".join(filter(None, _paragraphs(results))) + "\n"


def _paragraphs(results: Results) -> Iterator[str]:
    tally, matrix = tally_of(results), matrix_of(results)
    yield "# buglab results"
    yield f"**{tally.headline} {tally.second_line}".rstrip() + "**"
    yield _text(missing_shards(results))
    if tally.trials:
        counts = ", ".join(f"{tally.verdicts[v]} {v}" for v in VERDICTS if v in tally.verdicts)
        yield (
            f"{count(tally.trials, 'trial')} of one mistake on one loop, device and precision: "
            f"{counts}. A mistake counts as silent if it was silent in any trial."
        )
    yield _text(tally.of_controls)
    if split := silent_by_harm(results):
        yield "## What the silent mistakes harm"
        yield "Each is counted once, under the first line that applies to it."
        yield "\n".join(
            f"- **{harm}** ({len(names)}): {_text(', '.join(names))}"
            for harm, names in split.items()
        )
    if score := score_of(results):
        yield "## Tests"
        yield f"{score.sentence} {score.left_out}".rstrip()
        yield "\n".join(
            f"- {status}: {_text(row.mutant)} ({_text(wording.place(row))})"
            for status, rows in score.rows.items()
            for row in rows
            if status != "caught"
        )
    headings = [" ".join(filter(None, column)) for column in matrix.columns]
    for group, mutants in matrix.groups.items():
        yield f"## {GROUPS[group]}"
        lines = (
            [n, *(wording.qualified_label(r) if r else "" for r in rows)]
            for n, rows in mutants.items()
        )
        yield _table(["mutant", *headings], lines)
    if matrix.skipped or matrix.not_run:
        yield "## Not run"
        reasons = [*matrix.skipped, *((n, rows[0].reason) for n, rows in matrix.not_run.items())]
        yield "\n".join(f"- {_text(f'{name}: {reason}')}" for name, reason in reasons)
    if conditions := conditions_map(results):
        yield "## When does it bite?"
        yield _text(conditions.sentence)
        yield _table(
            [f"final {conditions.metric}", *(column.heading for column in conditions.columns)],
            [
                ["the correct loop", *(column.correct for column in conditions.columns)],
                *(
                    [name, *(f"{cell.bite}, {cell.detail}" for cell in cells)]
                    for name, cells in conditions.mistakes.items()
                ),
            ],
        )
    if judgements := judge_claims(results):
        yield "## What the tutorials claim"
        yield _table(
            ["claim", "judgement"], ([j.statement, wording.outcome(j)] for j in judgements)
        )
    if results.environment:
        yield "## Environment"
        yield "\n".join(f"- {_text(f'{k}: {v}')}" for k, v in results.environment.items())


def _table(headings: list[str], lines: Iterable[list[str]]) -> str:
    cells = [headings, ["---"] * len(headings), *lines]
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in cells)


def _text(text: str) -> str:
    one_line = " ".join(printable(_FOLDERS.sub("", text)).split())
    return _MARKUP.sub(lambda found: "\\" + found[0], one_line)
