"""Write `summary.md`. It has no timings or absolute paths, so that it can be committed."""

import re
from collections.abc import Iterable, Iterator

from buglab.lab.claims import judge_claims
from buglab.lab.claims.cases import listed
from buglab.lab.results import Results
from buglab.report import wording
from buglab.report.crib_sheet import (
    Cell,
    ConditionsMap,
    CribSheet,
    conditions_map,
    crib_sheet_of,
    final_losses,
    loss_or_reason,
)
from buglab.report.printable import printable
from buglab.report.results_file import missing_shards
from buglab.report.symptoms import silent_by_harm
from buglab.suite.score import score_of

# Inline code of these characters stays code. An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"(`[\w.(),=/ -]+`)|[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")
_FOLDERS = re.compile(r"(?<![^\s'\"(=`])(?:~?/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


def summary_markdown(results: Results) -> str:
    return "\n\n".join(filter(None, _paragraphs(results))) + "\n"


def _paragraphs(results: Results) -> Iterator[str]:
    tally, sheet = wording.Tally(results), crib_sheet_of(results)
    yield "# buglab results"
    yield f"**{tally.headline} {tally.second_line}".rstrip() + "**"
    yield _text(missing_shards(results))
    if sheet.core:
        yield from _crib_sheet(sheet)
    if score := score_of(results):
        yield "## Tests"
        yield f"{score.sentence} {score.left_out}".rstrip()
        yield _list(
            f"{status}: {row.mutant} ({wording.place(row)})"
            for status, rows in score.rows.items()
            for row in rows
            if status != "caught"
        )
    if conditions := conditions_map(results):
        yield from _conditions(conditions)
    if judgements := judge_claims(results):
        yield "## What the tutorials claim"
        yield _table(
            ["claim", "judgement"],
            ([_text(j.statement), _text(wording.outcome(j))] for j in judgements),
        )
    if sheet.further:
        yield "## Further mistakes"
    for family, lines in sheet.further.items():
        yield f"### {family}"
        yield "\n".join(
            f"- **{_text(line.name)}**: "
            + _text(f"{'; '.join(map(str, line.cells + line.elsewhere))}. Fix: {line.lead.row.fix}")
            for line in lines
        )
    if tally.trials:
        yield "## The counts"
        yield _text(f"{tally.scope} {tally.of_trials} {tally.of_controls}")
    if split := silent_by_harm(results):
        yield "What the silent mistakes harm. Each is listed once, under its most serious harm:"
        yield "\n".join(
            f"- **{harm}** ({len(cases)}): {_text(', '.join(c.row.mutant for c in cases))}"
            for harm, cases in split.items()
        )
    if sheet.skipped or sheet.not_run:
        yield "## Not run"
        yield _list([*sheet.skipped, *(f"{name}: {why}" for name, why in sheet.not_run.items())])
    if results.environment:
        yield "## Environment"
        yield _list(f"{name}: {value}" for name, value in results.environment.items())


def _crib_sheet(sheet: CribSheet) -> Iterator[str]:
    yield "## Crib sheet"
    yield _text(f"{sheet.origin} {wording.KEY}")
    has_others = any(line.elsewhere for line in sheet.core_lines)
    lines = (
        [
            _text(line.name + " ★" * line.is_of_the_eight + line.suffix),
            *map(_cells, line.cells),
            *[_cells(*line.elsewhere)] * has_others,
            _text(line.lead.row.fix),
        ]
        for line in sheet.core_lines
    )
    yield _table(["mistake", *sheet.headings, *["on other loops"] * has_others, "fix"], lines)
    if sheet.the_eight:
        yield _text(f"★ {wording.THE_EIGHT}: {listed(sheet.the_eight)}.")


def _conditions(conditions: ConditionsMap) -> Iterator[str]:
    yield "## Adam or SGD, with or without gradient clipping"
    yield _text(f"The final {conditions.metric} of `{conditions.loop}`. {conditions.sentence}")
    correct = [final_losses(each.references) for each in conditions.columns.values()]
    lines = [
        [_text(name), *(_cells(Cell(wording.label(c.row), loss_or_reason(c))) for c in cases)]
        for name, cases in conditions.mistakes.items()
    ]
    yield _table(
        ["mistake", *map(str, conditions.columns)], [["the correct loop", *correct], *lines]
    )


def _cells(*cells: Cell) -> str:
    return "<br>".join(f"**{c.label}**{_text(str(c)).removeprefix(c.label)}" for c in cells)


def _table(headings: list[str], lines: Iterable[list[str]]) -> str:
    """The lines are Markdown already."""
    cells = [list(map(_text, headings)), ["---"] * len(headings), *lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_text(item)}" for item in items)


def _text(text: str) -> str:
    one_line = " ".join(printable(_FOLDERS.sub("", text)).split())
    return _MARKUP.sub(lambda found: found[1] or "\\" + found[0], one_line)
