"""`diff` with ranks: each against its like, and a parallel run against a single one."""

import json
import re
from pathlib import Path

import pytest
from parallel_loop import PARALLEL

from buglab.analysis.run import Run
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.commands.formats import render
from buglab.commands.record import record_target
from buglab.commands.targets import resolve
from buglab.comparison import compare
from buglab.errors import CannotJudge, UsageError
from buglab.experiment.noise import Noise
from buglab.experiment.options import RunOptions
from buglab.experiment.verdicts import Verdict, judge

pytestmark = pytest.mark.slow


@pytest.fixture
def diff(runner, write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script(PARALLEL)

    def run(old_nproc, old_args, nproc, new_args, steps=None):
        args = {"old_args": old_args.split(), "new_args": new_args.split()}
        options = RunOptions(steps, nproc=nproc)
        sides = resolve_sides("train.py", None, options, old_nproc=old_nproc, **args)
        return diff_sides(*sides, runner=runner)

    return run


def test_every_rank_is_compared_and_the_one_at_fault_is_named(trace_of):
    def run(*args):
        return Run(trace_of(PARALLEL, args=args, nproc=2))

    old = run()
    first = judge(old, run("other-data"), Noise()).changes[0]
    assert (first.step, first.cause, first.ranks) == (3, "batch", (1,))
    racing = judge(old, run("all-save"), Noise())
    assert racing.verdict is Verdict.SILENT
    assert [(each.cause, each.ranks) for each in racing.changes] == [("checkpoint", (1,))]
    assert compare(old, run("last-saves", "split-evaluation")).differences == []


def test_a_baseline_holds_every_rank_stays_as_it_is_and_allows_rounding(diff, runner):
    stored = resolve("train.py", ["timed"]), Path("old.trace"), RunOptions(nproc=2)
    assert [record_target(*stored, runner=runner).changed for _ in range(2)] == [True, False]

    def against_baseline(*args, nproc=None):
        sides = resolve_sides("old.trace", "train.py", RunOptions(nproc=nproc), args=args)
        return diff_sides(*sides, runner=runner)

    result = against_baseline("rewritten", "other-data")
    assert result.rounding_from == 1
    assert str(result).startswith("step 3, rank 1: batch")
    assert json.loads(render(result, "json"))["differences"][0]["ranks"] == [1]
    with pytest.raises(CannotJudge, match="cannot compare 2 ranks with 1 against a baseline"):
        against_baseline(nproc=1)
    with pytest.raises(UsageError, match="number of ranks cannot be set"):
        resolve_sides("old.trace", "train.py", RunOptions(), old_nproc=1)


@pytest.mark.parametrize(("nproc", "style"), [(3, "split-evaluation"), (2, "fsdp")])
def test_a_correct_parallel_run_equals_the_single_one(nproc, style, diff):
    result = diff(1, "clip", nproc, f"clip {style}")
    assert result.same, str(result)


def test_a_number_that_may_be_one_ranks_share_is_no_pass(diff):
    with pytest.raises(CannotJudge, match=r"'loss' in model.pt.*share.*--ignore checkpoint"):
        diff(1, "own-loss", 2, "own-loss", steps=6)


def test_a_parallel_run_that_trains_alike_must_still_evaluate_save_and_report(diff):
    result = diff(1, "", 2, "no-evaluation no-saving")
    causes = [each.cause for each in result.differences]
    assert causes == ["evaluation", "checkpoint", "printed metric"], str(result)


@pytest.mark.parametrize(
    ("both", "parallel", "cause", "layer", "words"),
    [
        ("clip-shards", "fsdp", "gradient", "0", "1.41 times that"),
        ("clip-early", "by-hand", "gradient", "0", "away from that"),
        ("", "bias-summed", "gradient", "4", "the gradient of 4.bias"),
        ("", "full-batches", "batch", None, "24 rows over 2 ranks"),
        ("dropout-and-norm", "", "RNG", "3.0", "(?s)dropout is no .* batch normalisation is no "),
    ],
    ids=["clip on shards", "early clip", "one bias", "batch", "dropout and BatchNorm"],
)
def test_a_parallel_run_that_differs_under_adam_is_told_why(
    both, parallel, cause, layer, words, diff
):
    result = diff(1, both, 2, f"{both} {parallel}", steps=2)
    assert (result.first_step, result.cause, result.differences[0].layer) == (1, cause, layer)
    assert re.search(words, str(result))
