"""A baseline that any release stored must open whole, and must still match its script."""

import json
import shutil
from pathlib import Path

import pytest

from buglab.analysis.compare import compare
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.trace import storage

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = range(1, storage.FORMAT + 1)


def named_events(text):
    header, *rows, _ = map(json.loads, text.splitlines())
    sites = header["sites"]
    stacks = [[sites[number]["line"] for number in stack] for stack in header["stacks"]]
    for kind, *values in rows:
        fields = dict(zip(header["fields"][kind], values, strict=True))
        yield kind, fields | {"stack": stacks[fields["stack"]]}


@pytest.mark.parametrize("number", FORMATS)
def test_every_stored_value_survives_reading(number):
    path = FIXTURES / f"format-{number}.trace"
    stored = list(named_events(path.read_text(encoding="utf-8")))
    read = list(named_events(storage.dumps(storage.load(path))))
    assert len({kind for kind, _ in stored}) >= 18
    for (kind, fields), (kind_read, fields_read) in zip(stored, read, strict=True):
        values = {name: value for name, value in fields.items() if not name.endswith("_at")}
        values.pop("forced_dropout", None)  # these too number a stack
        assert (kind, values) == (kind_read, {name: fields_read[name] for name in values})


@pytest.mark.parametrize("number", FORMATS)
def test_a_stored_baseline_matches_its_script_and_no_other(number, runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = Path(shutil.copy(FIXTURES / f"format_{number}.py", tmp_path))
    baseline = Run(storage.load(FIXTURES / f"format-{number}.trace"))
    comparison = compare(baseline, Run(runner.run(Job(script_target(script)))))
    assert comparison.differences == [] and comparison.steps == 12

    script.write_text(script.read_text().replace("0.25)\n", "0.2)\n"))
    assert compare(baseline, Run(runner.run(Job(script_target(script))))).first.cause == "gradient"
