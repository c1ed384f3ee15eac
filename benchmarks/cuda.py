"""Check buglab on a GPU: its tests, the lab in each precision, and the probe's cost.

Each part replaces its own section of the summary, and the lab's parts their own verdicts.
Those are stored as they come, and `--resume` goes on with a part that was cut short.
"""

import argparse
import csv
import io
import os
import platform
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.probe import TARGET
from benchmarks.tables import at_most, table, without_target
from benchmarks.turns import WORKLOAD, run_pair
from buglab.analysis.wording import count
from buglab.cli.output import BAD_USAGE, FOUND, OK, progress_bar, say
from buglab.commands.lab import LabCommand, run
from buglab.errors import BuglabError
from buglab.execution.hardware import list_gpus
from buglab.lab import expectations
from buglab.lab.plan import PRECISIONS, Request
from buglab.lab.results import Results, Row
from buglab.output_files import write_files

ROOT = Path(__file__).resolve().parents[1]
VERDICTS = ROOT / "mutants" / "verdicts.csv"
PARTS = ("tests", *PRECISIONS, "probe")


@dataclass(frozen=True)
class Place:
    """Where the parts run, and where they write."""

    device: str  # as torch names it
    title: str
    hardware: str
    tests: str
    transformer: tuple[int, int]  # its width and its batch size
    runs: Path
    summary: Path
    verdicts: Path


@dataclass(frozen=True)
class Done:
    text: str
    passed: bool = True


def on_gpu() -> Place:
    gpus = list_gpus()
    if not gpus.found:
        print(f"make cuda needs a GPU: {gpus.why_none}", file=sys.stderr)
        sys.exit(BAD_USAGE)
    reports = ROOT / "reports"
    files = reports / "cuda", reports / "cuda.md", VERDICTS
    return Place("cuda", "buglab on CUDA", gpus.found[0].name, "tests/cuda", (768, 128), *files)


def on_stand_in() -> Place:
    command = [sys.executable, str(ROOT / "tests" / "stand_in" / "build.py")]
    built = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    _add_to_import_path(built)
    sys.path.append(built)  # a spawned process takes its path from this one
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = ROOT / "reports" / "stand-in"
    files = folder, folder / "summary.md", folder / "verdicts.csv"
    title = "buglab on the stand-in device, which is no GPU"
    return Place("standin", title, "the stand-in device", "tests/stand_in", (12, 2), *files)


def _add_to_import_path(folder: object) -> None:
    inherited = os.environ.get("PYTHONPATH", "")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder), inherited)))


def run_tests(place: Place, keyword: str) -> Done:
    command = [sys.executable, "-m", "pytest", "-q", "-ra", "--color=no", "-k", keyword]
    done = subprocess.run([*command, place.tests], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    outcomes = re.findall(
        r"(?m)^(?:FAILED|ERROR|SKIPPED|CUDA:) .*|^\d+ \w+.* in \S+s.*", done.stdout
    )
    chosen = f" -k {keyword!r}" * bool(keyword)
    lines = "\n".join([f"$ pytest {place.tests}{chosen}", *outcomes])
    return Done(f"```\n{lines}\n```", done.returncode == 0)


def run_lab(place: Place, precision: str, options: argparse.Namespace) -> Done:
    if place.device == "cuda" and precision == "bf16" and not list_gpus().found[0].has_bf16:
        return Done("Skipped: this GPU has bf16 only by emulation.")
    request = Request(
        loops=tuple(options.loop),
        only=tuple(options.only),
        devices=(place.device,),
        precisions=(precision,),
        known_devices=(place.device,),
    )
    judged: list[Row] = []

    def keep(row: Row) -> None:
        """Store each verdict as it comes, so that a part that is cut short loses none."""
        judged.append(row)
        _store_verdicts(place.verdicts, expectations.to_csv(Results(results=[row])), whole=False)
        unfinished = "**Not finished.** `--resume` goes on from here."
        _store_section(place, precision, f"{unfinished}\n\n{_verdicts_of(judged, options)}")

    command = LabCommand(request, place.runs / precision, options.jobs, resume=options.resume)
    results = run(command, progress_bar, say, keep).results
    _store_verdicts(place.verdicts, expectations.to_csv(results), whole=not options.only)
    notes = (f"- `{each.loop}`: {note}" for each in results.experiments for note in each.notes)
    return Done("\n".join([_verdicts_of(results.results, options), *notes]).strip())


def _verdicts_of(rows: list[Row], options: argparse.Namespace) -> str:
    """Count the verdicts, and list each that differs from the CPU's."""
    on_cpu = expectations.read(VERDICTS).verdicts
    counts = Counter(row.verdict for row in rows)
    chosen = ", ".join([*options.loop, *options.only])
    lines = [
        f"{count(len(rows), 'trial')}{f' (only {chosen})' * bool(chosen)}: "
        + ", ".join(f"{number:,} {verdict}" for verdict, number in counts.most_common())
        + ".",
        "",
    ]
    for row in rows:
        was = on_cpu.get((row.loop, row.mutant, "cpu", row.precision), "not listed")
        if was != row.verdict:
            lines.append(f"- `{row.mutant}` on `{row.loop}`: {row.verdict}; on the CPU, {was}")
    return "\n".join(lines)


def _store_verdicts(path: Path, measured: str, *, whole: bool) -> None:
    """Replace the rows that ran. `whole`: a row of theirs that did not run exists no longer."""

    def part_of(row: list[str]) -> tuple[str, ...]:
        loop, mutant, device, precision = row[:4]
        return loop, "" if whole else mutant, device, precision

    header, *new = csv.reader(io.StringIO(measured))
    old = list(csv.reader(io.StringIO(path.read_text("utf-8"))))[1:] if path.exists() else []
    ran = set(map(part_of, new))
    text = io.StringIO()
    kept = (row for row in old if part_of(row) not in ran)
    csv.writer(text, lineterminator="\n").writerows([header, *kept, *new])
    write_files({path: text.getvalue()})


def time_probe(place: Place) -> Done:
    width, batch = place.transformer
    updates, block = (110, 10) if place.device == "cuda" else (20, 10)
    args = "transformer", width, updates, block, f"--batch={batch}", f"--device={place.device}"
    plain, probed = run_pair(WORKLOAD, args, on_device=True)
    # The first turn starts the device and its libraries.
    seconds = sum(plain.turns[1:])
    ratio = sum(probed.turns[1:]) / seconds
    # The stand-in's speed says nothing about a GPU's, so it has no target to meet.
    judged = at_most(ratio, TARGET) if place.device == "cuda" else without_target(ratio)
    row = [f"{probed.parameters:,}", f"{1000 * seconds / (updates - block):,.1f} ms", *judged]
    method = (
        f"wall time of updates {block + 1} to {updates} of a transformer, in two processes that "
        f"take turns every {block} updates, with and without the probe."
    )
    columns = "parameters", "an update with no probe", "with the probe", "target", "met"
    return Done(table("", method, columns, [row]).partition("\n\n")[2])


def _store_section(place: Place, part: str, text: str) -> None:
    earlier = place.summary.read_text("utf-8") if place.summary.exists() else ""
    sections = dict(re.findall(r"(?ms)^## (\w+)\n\n(.*?)\n*(?=^## |\Z)", earlier)) | {part: text}
    body = (f"## {name}\n\n{sections.get(name, 'Not run.')}\n" for name in PARTS)
    write_files({place.summary: "\n".join([f"# {place.title}\n", *body])})


def _run_part(place: Place, part: str, options: argparse.Namespace) -> Done:
    try:
        if part == "tests":
            return run_tests(place, options.k)
        return time_probe(place) if part == "probe" else run_lab(place, part, options)
    except (BuglabError, ChildProcessError) as error:
        return Done(f"```\n{error}\n```", passed=False)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--stand-in", action="store_true", help="take the same steps on the tests' stand-in device")
    add("--loop", nargs="+", default=[], help="in the lab, only these loops")
    add("--only", nargs="+", default=[], help="in the lab, only these mutants")
    add("--jobs", type=int, help="in the lab, at most so many jobs at a time")
    add("--resume", action="store_true", help="in the lab, run only the jobs that are missing")
    add("-k", default="", help="only the tests that match, as for pytest")
    options = parser.parse_args()
    place = on_stand_in() if options.stand_in else on_gpu()
    _add_to_import_path(ROOT)  # buglab need not be installed
    software = f"Python {platform.python_version()}, torch {version('torch')}"
    failed = []
    for part in options.parts:
        say(f"{part}, on {place.hardware}")
        start = time.monotonic()
        done = _run_part(place, part, options)
        failed += [part] * (not done.passed)
        took = f"{'Ran' if done.passed else '**Failed**'} in {time.monotonic() - start:.0f} s"
        _store_section(place, part, f"{took} on {place.hardware}, {software}.\n\n{done.text}")
    print(f"{place.summary.read_text('utf-8')}\nsummary: {place.summary}")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return FOUND if failed else OK


if __name__ == "__main__":
    sys.exit(main())
