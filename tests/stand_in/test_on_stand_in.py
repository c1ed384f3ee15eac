"""The loops, the core mutants and the probe on a second device. One file, to share its servers."""

import csv
import functools
from pathlib import Path

import pytest
from probe import on_device
from probe.on_device import BY_HAND, USUAL
from stand_in.waits import added_by_probe, loop_commands

import buglab
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun
from buglab.experiment.verdicts import judge
from buglab.lab.plan import LOOPS
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.generate import mutants_of
from buglab.mutation.mutant import Group
from buglab.rules import apply_rules
from buglab.source.script import Script
from buglab.trace import storage
from buglab.trace.events import Forward, Update
from buglab.trace.watch import BlindSpot, Lockstep, Watch

pytestmark = pytest.mark.slow

VERDICTS = Path(__file__).parents[2] / "mutants" / "verdicts.csv"
loop = functools.partial(on_device.loop, device="standin")


def test_the_stand_in_counts_waits_refuses_mixed_devices_and_has_a_thread_for_backward(
    write_script, run_plainly
):
    script = write_script("""
        import threading, torch
        x = torch.ones(3, device="standin", requires_grad=True)
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        threads = [threading.get_ident()]
        x.sum().backward()
        before = torch.standin.waits(), torch.standin.bytes_to_host()
        x.grad.cpu(), x.grad.sum().item(), x.grad * 2
        waits, moved = torch.standin.waits(), torch.standin.bytes_to_host()
        print(len(set(threads)), waits - before[0], moved - before[1])
        try:
            x + torch.ones(3)
        except RuntimeError as error:
            print(error)
    """)
    assert run_plainly(script).startswith("2 2 16\nExpected all tensors to be on the same device")


@pytest.mark.parametrize("name", loop_commands())
def test_the_probe_leaves_a_loop_alone_and_adds_at_most_one_wait(
    name, tmp_path, runner, run_plainly
):
    file, args = loop_commands()[name]
    added = added_by_probe(file.read_text(), args, tmp_path, runner, run_plainly, most_updates=40)
    assert added.prints_the_same
    # Onecycle misses the target: only three updates share a save, a load and the end of the run.
    assert added.waits <= (5 if name == "onecycle" else 1)
    assert added.trace.notes == []
    assert apply_rules(Run(added.trace)).findings == []


def test_each_core_mutant_gets_the_verdict_that_it_has_on_the_cpu(runner):
    with VERDICTS.open() as file:
        rows = [row for row in csv.DictReader(file) if row["device"] == "cpu"]
    on_cpu = {(row["loop"], row["precision"], row["mutant"]): row["verdict"] for row in rows}
    left = [entry for entry in CATALOGUE.values() if entry.group is Group.CORE]
    found, expected = {}, {}
    for loop, precision, steps, not_yet in (
        ("amp", "fp16", 14, {"step-bypasses-scaler"}),  # which matters only on an overflow
        ("amp", "fp16", 64, ()),
        ("onecycle", "fp32", 5, ()),
    ):
        target = LOOPS[loop].target(loop_commands()[f"{loop} {precision}".removesuffix(" fp32")][1])
        reference = LiveRun(Job(target, max_steps=steps), runner)
        script = Script(target.project.root, reference.require_training())
        entries = [entry for entry in left if entry.name not in not_yet]
        mutants = [m for e in entries for m in mutants_of(e, script) if not m.not_applicable]
        for mutant, variant in [(m, reference.variant(m.files)) for m in mutants]:
            base = reference.variant(mutant.setup) if mutant.setup else reference
            found[mutant.name] = judge(base.run, variant.run, Noise()).verdict
            expected[mutant.name] = on_cpu[loop, precision, mutant.name]
        left = [entry for entry in left if entry.name not in found]
    assert left == []
    # torch keeps a Parameter's identity across a move only for the devices that it ships with.
    assert found == expected | {"convert-after-optimizer": "crash"}


@pytest.mark.parametrize(("name", "fused"), on_device.BATCHED_READS)
def test_reading_in_batches_gives_the_trace_that_reading_at_once_gives(name, fused, trace_of):
    on_device.check_batched_reads(trace_of, "standin", name, fused)


def test_lockstep_tells_rounding_from_a_small_change(
    write_script, tmp_path, monkeypatch, runner, run_commands_on
):
    monkeypatch.chdir(tmp_path)
    run_commands_on(runner)
    on_device.check_lockstep(write_script, "standin")


def test_updates_by_hand_that_are_seen_too_late_are_a_blind_spot(trace_of):
    step = f"model.zero_grad(); loss().backward(); optimizer.step() if step < 10 else {BY_HAND}"
    assert trace_of(loop(step)).blind_spots == [BlindSpot.UNCOUNTED_UPDATES]


def test_a_device_that_fails_leaves_only_complete_events(trace_of):
    trace = trace_of(loop() + "torch.cat = None\n")
    assert trace.steps == 8 and all(update.sketch for update in trace.of(Update))
    assert "could not observe the last updates" in trace.notes[0]


def test_a_reading_from_another_stream_is_waited_for(trace_of):
    before = """
        class Stream(str):
            def synchronize(self):
                print(self)
        torch.accelerator.current_stream = lambda device: Stream("side" if step == 10 else "main")
    """
    assert trace_of(loop(before=before)).output == "side\n"


@pytest.mark.parametrize("check", [False, True])
def test_no_batch_and_no_output_is_copied_to_the_host(check, tmp_path, runner, run_plainly):
    step = f"{USUAL}; model(x); step == 13 and model.float()"  # which brings what waits
    small, large = (
        added_by_probe(loop(f"{grow}; {step}"), [], tmp_path, runner, run_plainly, check=check)
        for grow in ("pass", "x, y = x.repeat(101, 1), y.repeat(101)")
    )
    assert small.bytes_to_host > 0
    # Only `check` moves anything for a row: 8 bytes for each of the 13 inputs and 6 targets that
    # follow update 8. The figures are for each of the 5 updates that are counted.
    for_each_row = (large.bytes_to_host - small.bytes_to_host) * 5 / 800
    # It also samples at most 512 floats of each of those targets: all 8, or every third of 808.
    sampled = 6 * 4 * (270 - 8) / 800
    assert for_each_row == pytest.approx(8 * (13 + 6) + sampled if check else 0)


def test_lockstep_waits_no_more_for_more_parameters(tmp_path, runner):
    waits = []
    for layers in (1, 6):
        deep = f"mlp = lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range({layers})))"
        step = f"before = torch.standin.waits(); {USUAL}; waits = torch.standin.waits() - before"
        (file := tmp_path / "train.py").write_text(loop(step, before=deep) + "print(waits)\n")
        roles = (Watch(lockstep=Lockstep(f"of-{layers}", leads)) for leads in (True, False))
        jobs = [runner.submit(Job(script_target(file), watch=watch)) for watch in roles]
        waits.append([int(job.result().output) for job in jobs])
        last = jobs[1].result().handovers[-1]
        assert [gap for gap, _ in last.gradients.values()] == [0.0] * 2 * layers
    assert waits[0] == waits[1]


@pytest.mark.parametrize(("old", "new"), [("cpu", "standin"), ("standin", "cpu")])
def test_the_kind_of_digest_neither_raises_an_alarm_nor_hides_a_change(
    old, new, write_script, tmp_path, monkeypatch, runner, run_commands_on
):
    monkeypatch.chdir(tmp_path)
    run_commands_on(runner)
    # An evaluation's outputs are paired by the digest of its input. No weight shows this change.
    evaluation = "model.eval()\nwith torch.no_grad():\n    model(x)\n"
    flipped = "model.register_forward_hook(lambda _, x, y: -y)\n"
    write_script(loop(device=old, more=0) + evaluation, "old.py")
    write_script(loop(device=new, more=0) + evaluation, "same.py")
    write_script(loop(device=new, more=0) + flipped + evaluation, "changed.py")
    buglab.record("old.py", out="old.trace")
    assert storage.load(tmp_path / "old.trace").device_digests == (old == "standin")
    for before in ("old.trace", "old.py"):
        assert buglab.diff(before, "same.py").differences == ()
        assert [d.cause for d in buglab.diff(before, "changed.py").differences] == ["evaluation"]


def test_the_old_digests_are_made_on_a_device_when_a_baseline_has_them(trace_of):
    traces = trace_of(loop(device="cpu")), trace_of(loop(), watch=Watch(device_digests=False))
    on_cpu, on_device = ([forward.inputs for forward in trace.of(Forward)] for trace in traces)
    assert on_cpu == on_device


def test_a_device_without_take_or_float64_is_seen_to_train(trace_of):
    before = """
        torch.standin.limit()
        draws = iter(range(1000))
        torch.standin.get_rng_state = lambda device: torch.tensor([next(draws)])
        def mlp():
            model = nn.Sequential(nn.Linear(4, 80), nn.Tanh(), nn.Linear(80, 3))
            model[0].weight.data = model[0].weight.data.t().contiguous().t()
            return model
    """
    step = f"with torch.autocast(device, torch.bfloat16): {USUAL}"
    trace = trace_of(loop(step, before=before), watch=Watch(state=True, gradients=True))
    assert (trace.steps, trace.notes) == (14, [])
    assert {forward.autocast for forward in trace.of(Forward)} == {"bfloat16"}
    assert len({forward.rng for forward in trace.of(Forward)}) == 14
    assert trace.environment["accelerator_name"] == "stand-in device"
    assert not {"gpu", "cuda"} & trace.environment.keys()
