"""A baseline that any release stored must open whole, and must still match its script."""

import json
import shutil
from pathlib import Path

import pytest

from buglab.analysis.run import Run
from buglab.comparison import compare
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.experiment.scrub import portable_run
from buglab.trace import storage
from buglab.trace.events import Forward, Restore, StateKind, Update
from buglab.trace.watch import Watch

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
        if number == 1:
            values.pop("settings", None)  # migrated, and tested below
        assert (kind, values) == (kind_read, {name: fields_read[name] for name in values})


@pytest.mark.parametrize("number", FORMATS)
def test_a_stored_baseline_matches_its_script_and_no_other(number, runner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = Path(shutil.copy(FIXTURES / f"format_{number}.py", tmp_path))
    baseline = Run(storage.load(FIXTURES / f"format-{number}.trace"))

    def run():
        target = script_target(script)
        return portable_run(runner.run(Job(target, watch=Watch(state=True))), target)

    trace = run().trace
    if len({t.environment["torch"].partition("+")[0] for t in (trace, baseline.trace)}) > 1:
        pytest.skip("another release of torch may draw other dropout masks")
    noisy = baseline.trace.variation.noisy if number > 2 else ()
    comparison = compare(baseline, Run(trace), noisy=noisy)
    assert baseline.trace.format == number
    assert comparison.differences == comparison.unverified == [] and comparison.steps == 12
    assert ("too old" in str(comparison.uncompared)) == (number < 3)

    script.write_text(script.read_text().replace("0.25)\n", "0.2)\n"))
    assert compare(baseline, run(), noisy=noisy).first.cause == "gradient"


@pytest.mark.slow
def test_a_stored_baseline_of_two_ranks_opens_whole_and_matches_its_script(
    runner, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path = FIXTURES / "format-2-ranks.trace"
    baseline = storage.load(path)
    assert [(r.setup.rank, r.setup.nproc, r.steps) for r in baseline.ranks] == [
        (0, 2, 8),
        (1, 2, 8),
    ]
    stored = list(named_events(path.read_text(encoding="utf-8")))
    assert len(stored) == sum(len(rank.events) for rank in baseline.ranks)

    script = Path(shutil.copy(FIXTURES / "format_2_ranks.py", tmp_path))
    job = Job(script_target(script), nproc=2)
    assert compare(Run(baseline), Run(runner.run(job))).differences == []
    script.write_text(script.read_text().replace("set_epoch(epoch)", "set_epoch(0)"))
    assert compare(Run(baseline), Run(runner.run(job))).first.step == 5


def test_format_1_is_migrated_and_still_says_what_it_lacks_when_stored_again():
    trace = storage.loads(storage.dumps(storage.load(FIXTURES / "format-1.trace")))
    first, *later = trace.of(Update)
    assert first.settings.values["momentum"] == ((0.9,),) and not first.settings.adaptive
    assert first.settings.weight_decays == [0] and not any(update.settings for update in later)
    assert trace.format == 1 and next(trace.of(Forward)).dtypes == ()


def test_format_1_settings_of_several_groups_become_numbers():
    settings = storage._settings_from_text("betas=0.9,0.999 eps=?,1e-08 weight_decay=0|0.1")
    assert settings.values["betas"] == ((0.9, 0.999),)
    assert settings.values["eps"] == ((None, 1e-8),)
    assert settings.adaptive and settings.weight_decays == [0, 0.1]
    assert not storage._settings_from_text("warmup_steps=10").adaptive


def test_format_2_holds_what_the_probe_sees_of_settings_dtypes_and_restores(runner):
    stored = storage.load(FIXTURES / "format-2.trace")
    for trace in (stored, runner.run(Job(script_target(FIXTURES / "format_2.py")))):
        settings = next(trace.of(Update)).settings
        assert settings.adaptive and settings.weight_decays == [0, 1 / 30]
        assert {cohort.dtypes for cohort in trace.cohorts} == {("float32",), ("float64",)}
        assert [forward.dtypes for forward in trace.of(Forward)][-3:] == [
            ("float32",),
            ("bfloat16", "float32"),
            ("float64",),
        ]
        assert [(event.state, event.number, event.generator) for event in trace.of(Restore)] == [
            (StateKind.OPTIMIZER, 0, ""),
            (StateKind.SCHEDULER, 0, ""),
            (StateKind.SCALER, None, ""),
            *((StateKind.GENERATOR, None, name) for name in ("torch", "numpy", "random", "own")),
        ]
