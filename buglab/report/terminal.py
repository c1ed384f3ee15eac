"""The crib sheet and the counts that a run ends with."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from buglab.analysis.wording import count
from buglab.lab.results import Results
from buglab.lab.sentences import rests_on_one_seed
from buglab.report import wording
from buglab.report.crib_sheet import Cell, CribSheet, crib_sheet_of
from buglab.report.printable import printable
from buglab.report.results_file import missing_shards
from buglab.suite.score import APART, Score, score_of

_STYLES = {
    "unseen": "bold red",
    "silent": "yellow",
    "warning": "magenta",
    "crash": "blue",
    "equivalent": "green",
    "dormant": "dim",
}
_LEGEND = {
    "silent": "changed with no error or warning; the next word rates the final loss",
    "dormant": wording.MEANINGS["dormant"],
}
_MOST_LINES = 24  # with more further mistakes, only the report has their other trials


def print_table(results: Results, console: Console) -> None:
    sheet, tally = crib_sheet_of(results), wording.Tally(results)
    for table in (*_core_tables(sheet, console.width), _further_table(sheet), _notes(sheet)):
        if table.row_count:
            console.print(table)
            console.print()
    for verdict in (each for each in _LEGEND if each in tally.verdicts):
        console.print(_text(f"{verdict}: {_LEGEND[verdict]}", "dim"))
    lines = [_text(f"{tally.headline} {tally.second_line}".rstrip(), "bold")]
    lines += [_text(tally.of_trials), _text(tally.of_controls)]
    if unsure := sum(map(rests_on_one_seed, results.results)):
        lines.append(_text(f"In {count(unsure, 'trial')}, only one seed showed better or worse."))
    if sheet.not_run:
        lines.append(_text(f"{count(len(sheet.not_run), 'mutant')} not run; the report says why."))
    lines += [*map(_text, sheet.skipped), _text(missing_shards(results), "bold yellow")]
    score = score_of(results)
    for line in [*filter(None, lines), *(_score_lines(score) if score else ())]:
        console.print(line, soft_wrap=True)


def _core_tables(sheet: CribSheet, width: int) -> Iterator[Table]:
    """As many columns side by side as fit, so that no verdict is cut short."""
    if sheet.loop is None:
        return
    names = [line.name + line.suffix for line in sheet.core_lines]
    verdicts = [list(map(_verdict, line.cells)) for line in sheet.core_lines]
    widest = max(text.cell_len for texts in verdicts for text in texts)
    fit = max((width - max(map(len, names))) // (widest + 2), 1)
    for start in range(0, len(sheet.columns), fit):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for heading in (f"on {sheet.loop.loop}", *sheet.headings[start : start + fit]):
            table.add_column(_text(heading), overflow="fold")
        for name, texts in zip(names, verdicts, strict=True):
            table.add_row(_text(name), *texts[start : start + fit])
        yield table


def _further_table(sheet: CribSheet) -> Table:
    """Each mistake once, under its most misleading verdict."""
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for label in wording.LABELS:
        if alike := [line for line in sheet.further_lines if wording.label(line.lead.row) == label]:
            names = _text(", ".join(line.name for line in alike))
            table.add_row(_verdict(alike[0].cells[0]), str(len(alike)), names)
    return table


def _notes(sheet: CribSheet) -> Table:
    """The reasons and the conditions that the tables have no room for."""
    names: dict[str, list[str]] = defaultdict(list)
    for line in (*sheet.core_lines, *sheet.further_lines):
        is_core = line.lead.row.group == "core"
        for cell in line.cells:
            if cell.case is None or cell.case.row.verdict == "dormant":
                names[str(cell)].append(line.name)
            elif cell.where and (is_core or cell.where.startswith("only")):
                names[f"{cell.label} {cell.where}"].append(line.name)
        if line.elsewhere and (is_core or len(sheet.further_lines) <= _MOST_LINES):
            names["; ".join(map(str, line.elsewhere))].append(line.name)
    table = Table.grid()
    table.add_column(overflow="fold")
    for note, alike in names.items():
        table.add_row(_text(", ".join(dict.fromkeys(alike))) + _text(f": {note}", "dim"))
    return table


def _verdict(cell: Cell) -> Text:
    if cell.case is None:
        return Text(cell.label.replace("does not apply", "n/a"), "dim")
    words = wording.label(cell.case.row).replace(", looks", "").replace(",", "")
    return Text(words, _STYLES.get(wording.tone(cell.case.row), ""))


def _score_lines(score: Score) -> Iterator[Text]:
    for row in score.rows["missed"]:
        yield _text(f"\nmissed: {row.mutant} at {wording.place(row)}", "bold")
        for line in row.patch.replace("\r\n", "\n").rstrip("\n").split("\n"):
            if not line.startswith(("diff --git", "--- ", "+++ ")):
                yield _text(f"    {line}", {"+": "green", "-": "red"}.get(line[:1], "dim"))
        yield _text(f"  harm: {row.sentence}")
        if row.tests_hint:
            yield _text("  this test would catch it:")
            yield _text(textwrap.indent(row.tests_hint.rstrip(), "    "))
    yield _text(f"\n{score.sentence}", "bold")
    if rows := score.rows["not reached"]:
        yield _text(f"not reached: {', '.join(row.mutant for row in rows)}")
    for status, words in APART.items():
        if rows := score.rows[status]:
            yield _text(f"Outside the score, {words}: {', '.join(r.mutant for r in rows)}")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
