"""The loops, the core mutants and the probe on a second device. One file, to share its servers."""

import csv
from pathlib import Path

import pytest
from stand_in.waits import added_by_probe, loop_commands

from buglab.analysis.rules import apply_rules
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun
from buglab.experiment.verdicts import judge
from buglab.lab.loops import LOOPS
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.entry import Group
from buglab.mutation.generate import mutants_of
from buglab.source.script import Script

VERDICTS = Path(__file__).parents[2] / "mutants" / "verdicts.csv"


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
def test_a_loop_runs_on_the_stand_in_as_it_does_with_no_probe(name, tmp_path, runner, run_plainly):
    file, args = loop_commands()[name]
    added = added_by_probe(file.read_text(), args, tmp_path, runner, run_plainly, most_updates=20)
    assert added.prints_the_same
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
