"""Check that a report shows what it says, by reading the page in a browser.

    python tests/report_audit.py reports/latest/report.html

CI runs this on the default run. It knows nothing of how the page was made: it compares the page's
sentences with the data of the page's own charts and tables.
"""

import itertools
import math
import re
import shutil
import sys
from decimal import Decimal
from pathlib import Path

from playwright.sync_api import sync_playwright

from buglab.mutation.catalogue import CATALOGUE

READ_PAGE = """async () => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const text = (element) => element?.textContent.replace(/\\s+/g, " ").trim() ?? "";
  const data = all("[data-chart]").length ? await buglab.data() : {};
  const evidence = (root, isOwn = () => true) => ({
    charts: all("[data-chart]", root).filter(isOwn).map((plot) => ({
      title: text(plot.previousElementSibling),
      mark: data.charts[plot.dataset.chart].mark,
      lines: data.charts[plot.dataset.chart].lines
        .map(({ name, series }) => [name, data.series[series]]),
    })),
    table: all(".measurements tbody tr", root).filter(isOwn).map((row) => [...row.cells].map(text)),
    changes: all(".numbers[open] .changes td", root).map(text),
    output: all("samp", root).filter(isOwn).map(text).join(" "),
  });
  return {
    headline: text(document.querySelector("h1")),
    mistakes: all("[data-section]:not([data-family$=controls])")
      .map((line) => line.dataset.section),
    cells: all("#crib .outcome").map((cell) => ({
      mistake: cell.closest("tbody").dataset.section, link: cell.hash?.slice(1) ?? "",
      label: text(cell.querySelector(".verdict")), text: all(".text", cell).map(text).join("; "),
    })),
    panels: Object.fromEntries(all(".panel").map((panel) => [panel.id, {
      label: text(panel.querySelector(".sentence .verdict")),
      sentence: text(panel.querySelector(".sentence > :last-child")),
      harms: text(panel.querySelector(".sentence + p")),
      ...evidence(panel, (element) => !element.closest(".proof")),
    }])),
    links: all(".evidence a").map((link) => {
      const shown = document.getElementById(link.hash.slice(1))?.querySelector(".shown");
      return {
        link: link.hash.slice(1), says: text(link.closest("li").querySelector(".measured")),
        cells: shown ? all("td, .gradient, samp", shown).map(text) : [],
        ...(shown ? evidence(shown) : { charts: [], table: [] }),
      };
    }),
  };
}"""
NUMBER = r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?(?: [kMG]?B\b)?"
UNITS = {"": 1, "B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
# An edit that moves a call also moves what torch allocates on its first use.
FIRST_USE = 16_000
UNCHANGED = ("equivalent", "dormant")


def parse(figure):
    """Its value, and how far from that a number may be and still round to it."""
    digits, _, unit = figure.replace(",", "").partition(" ")
    last_place = Decimal(digits).as_tuple().exponent
    if last_place >= 0 and "e" not in digits:  # "1" stands for 1.00, and not for 1.4
        last_place = min(0, len(digits.lstrip("-")) - 3)
    value = float(digits) * UNITS[unit]
    return value, 0.5 * 10.0**last_place * UNITS[unit] + 1e-3 * abs(value)


def reads_as(figure, value):
    expected, margin = parse(figure)
    return value is not None and abs(value - expected) <= margin


def lines_of(shown, title=""):
    """For each chart whose title has these words, each line's points by the line's name."""
    charts = (chart for chart in shown["charts"] if title in chart["title"])
    return [{n: dict(zip(*xy, strict=True)) for n, xy in chart["lines"]} for chart in charts]


def last(points):
    return [None, *points.values()][-1]


def ends_at(panel, own, reference):
    return any(
        reads_as(own, last(chart.get("mutant", {})))
        and reads_as(reference, last(chart["reference"]))
        for chart in lines_of(panel, "Validation loss")
    )


def averages(panel, own, reference):
    return any(
        reads_as(own, last(chart.get("mutant, mean", {})))
        and reads_as(reference, last(chart.get("reference, mean", {})))
        for chart in lines_of(panel, "Training loss")
    )


def is_not_finite(panel, metric, reference):
    return any(
        last(chart["mutant"]) is None
        and (not reference or reads_as(reference, last(chart["reference"])))
        for chart in lines_of(panel, metric.capitalize())
    )


def differs_at(panel, rank, update, own, reference):
    step, charts = parse(update)[0], lines_of(panel)
    if rank:  # each side then has a chart of its own, the reference's first
        ranks = [chart[rank] for chart in lines_of(panel, "of each rank")]
        charts = [
            {"reference": a, "mutant": b} for a, b in zip(ranks[::2], ranks[1::2], strict=True)
        ]
    return any(
        reads_as(own, chart.get("mutant", {}).get(step))
        and reads_as(reference, chart.get("reference", {}).get(step))
        for chart in charts
    )


def is_in_open_table(panel, own, reference):
    """For what no curve follows, such as the rows of a batch."""
    return (reference, own) in itertools.pairwise(panel["changes"])


def grows_by(panel, size):
    """From one point of the mutant's memory curve to the next, in the median."""
    for chart in lines_of(panel, "Memory"):
        points = list(chart.get("mutant", {}).items())
        rises = sorted((b - a) / (j - i) for (i, a), (j, b) in itertools.pairwise(points))
        if rises and math.isclose(rises[len(rises) // 2], parse(size)[0], rel_tol=0.1):
            return True
    return False


def prints(panel, own, reference):
    pairs = list(zip(re.findall(NUMBER, own), re.findall(NUMBER, reference), strict=False))
    return any(
        reads_as(a, chart["mutant"][x]) and reads_as(b, chart["reference"].get(x))
        for chart in lines_of(panel, "number shown")
        for x in chart["mutant"]
        for a, b in pairs
        if a != b
    )


def is_marked(panel, update):
    return any(chart["mark"] == parse(update)[0] for chart in panel["charts"])


def is_listed(shown, figure):
    """In the table of measurements, or as the top of a curve."""
    cells = " ".join(cell for row in shown["table"] for cell in row[1:])
    values = [parse(each)[0] for each in re.findall(NUMBER, cells)]
    curves = (points.values() for chart in lines_of(shown) for points in chart.values())
    values += [max(filter(None, curve), default=None) for curve in curves]
    return any(reads_as(figure, value) for value in values)


# What a sentence can say, and what must then be on its panel. Other figures must be in its table.
N = f"({NUMBER})"
CURVED = r"[\w ]*(?:loss|norm|rate)[\w ]*"
PHRASES = [
    (r"^Stops [^:]*: (.*)", lambda panel, error: error in panel["output"]),
    (r"prints “(.*)” where the reference prints “(.*)”", prints),
    (rf"validation loss ends at {N} \(reference: {N}\)", ends_at),
    (rf"training loss averages {N} \(reference: {N}\)", averages),
    (rf"(\w+ loss) is not finite(?: \(reference: {N}\))?", is_not_finite),
    (rf"(?:(rank \d+) at )?update {N},? the {CURVED} is {N}, not {N}", differs_at),
    (r" is ((?:(?! is ).)*\d.*?), not (.*?)\.(?= |$)", is_in_open_table),
    (rf"grows by {N} per", grows_by),
    (rf"update {N}", is_marked),
    (r"seed \d+|\d+ seeds|ranks? \d+", lambda panel: True),  # these name runs, and measure nothing
]


def sentences_match_their_charts(page):
    for id, panel in page["panels"].items():
        rest = panel["sentence"]
        for pattern, holds in PHRASES:
            for found in re.finditer(pattern, rest):
                if not holds(panel, *found.groups()):
                    yield f"{id}: no chart shows “{found[0]}”"
            rest = re.sub(pattern, "", rest)
        # A loss must be on a curve, however the sentence is worded.
        counts = {**panel, "table": [row for row in panel["table"] if "loss" not in row[0]]}
        for figure in re.findall(NUMBER, rest):
            if not is_listed(counts, figure):
                yield f"{id}: {figure} is in no chart or table: {panel['sentence']}"
        distances = [chart["mutant"] for chart in lines_of(panel, "Weight distance")]
        if "harms the weights" in panel["harms"] and not all(any(d.values()) for d in distances):
            yield f"{id}: it harms the weights, but their distance stays 0"


def coincide(chart):
    """A chart with one line shows the gap between the two sides."""
    lines = [points for name, points in chart.items() if not name.endswith("mean")]
    return lines[0] == lines[1] if lines[1:] else not any(lines[0].values())


def hold_the_same_memory(chart):
    reference, mutant = chart["reference"], chart["mutant"]
    return all(abs(mutant[x] - reference[x]) <= FIRST_USE for x in mutant.keys() & reference.keys())


def unchanged_trials_coincide(page):
    for id, panel in page["panels"].items():
        for chart, lines in zip(panel["charts"], lines_of(panel), strict=True):
            are_alike = hold_the_same_memory if "Memory" in chart["title"] else coincide
            if panel["label"] in UNCHANGED and not are_alike(lines):
                yield f"{id}: nothing changed, but the curves of “{chart['title']}” differ"


def claims_link_to_their_evidence(page):
    for each in page["links"]:
        link, says, charts = each["link"], each["says"], lines_of(each)
        if not (each["cells"] or charts):
            yield f"{link}: there is no evidence for “{says}”"
        quoted = [parse(figure)[0] for figure in re.findall(NUMBER, " ".join(each["cells"]))]
        for update, figure in re.findall(rf"(update |reference: )?{N}", says):
            is_on_an_axis = update and any(
                parse(figure)[0] in p for c in charts for p in c.values()
            )
            points = [y for chart in charts for p in chart.values() for y in p.values()]
            values = quoted + (points if "uses" in says else [])
            if not (
                is_on_an_axis or is_listed(each, figure) or any(reads_as(figure, v) for v in values)
            ):
                yield f"{link}: its evidence lacks the {figure} of “{says}”"
        digests = [row[1:] for row in each["table"] if row[0].startswith("Digest")]
        are_alike = all(map(coincide, charts)) and bool(digests) and len(set(digests[0])) == 1
        if ("bit-identical" in says and not are_alike) or ("mutant differ" in says and are_alike):
            yield f"{link}: its evidence contradicts “{says}”"


def cells_have_a_verdict_or_a_reason(page):
    for cell in page["cells"]:
        trial = page["panels"].get(cell["link"])
        if trial is None and not (cell["label"] == "does not apply" and cell["text"]):
            yield f"{cell['mistake']}: a cell has no verdict: {cell['label']} {cell['text']}"
        elif trial and trial["label"] != cell["label"]:
            yield f"{cell['link']}: its cell says {cell['label']}, and its panel {trial['label']}"
        elif cell["label"] == "dormant" and not cell["text"]:
            yield f"{cell['link']}: it is dormant, and gives no reason"


def leaks_rise_above_the_reference(page):
    for id, panel in page["panels"].items():
        if "memory grows" not in panel["sentence"]:
            continue
        leading = lines_of(panel)[0]
        own, reference = (
            list(leading.get(side, {0: 0}).values()) for side in ("mutant", "reference")
        )
        if "Memory" not in panel["charts"][0]["title"] or max(own) <= max(reference):
            yield f"{id}: it leaks, but its chart's peak is not above the reference's"
        phase = "evaluation" if "per evaluation" in panel["sentence"] else "training"
        peaks = [row[1:] for row in panel["table"] if row[0] == f"Peak memory in {phase}"]
        if not any(parse(new)[0] > parse(old)[0] for old, new in peaks):
            yield f"{id}: it leaks, but its peak in {phase} is not above the reference's: {peaks}"


def every_mistake_is_listed(page):
    counted = re.match(r"\d+ of (\d+)", page["headline"])
    if not counted or int(counted[1]) != len(page["mistakes"]):
        yield f"the page lists {len(page['mistakes'])} mistakes under “{page['headline']}”"
    for name, entry in CATALOGUE.items():
        if entry.group == "core" and name not in page["mistakes"]:
            yield f"{name}: this core mistake is not on the crib sheet"


CHECKS = (
    sentences_match_their_charts,
    unchanged_trials_coincide,
    claims_link_to_their_evidence,
    cells_have_a_verdict_or_a_reason,
    leaks_rise_above_the_reference,
    every_mistake_is_listed,
)


def main(report):
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        tab = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        tab.goto(Path(report).resolve().as_uri(), timeout=120_000)
        page = tab.evaluate(READ_PAGE)
    problems = [problem for check in CHECKS for problem in check(page)]
    read = {name: len(page[name]) for name in ("panels", "links", "cells")}
    print(*problems, f"{len(problems)} problems in {read}", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
