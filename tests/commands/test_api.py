import dataclasses
import functools

import pytest

import buglab


def train(lr=0.1, clear=True):
    import torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(5):
        if clear:
            optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()


def test_the_public_names_are_these():
    assert [getattr(buglab, name).__name__ for name in buglab.__all__] == [
        *("BuglabError", "CannotJudge", "CheckResult", "DiffResult", "Difference", "Finding"),
        *("Location", "RecordResult", "UsageError", "check", "diff", "record"),
    ]


def test_check_takes_a_function_and_points_into_it():
    assert buglab.check(train).clean
    location = buglab.check(functools.partial(train, clear=False)).findings[0].location
    assert location.file.endswith("test_api.py")
    assert "backward" in location.source or "optimizer.step" in location.source


def test_a_function_can_be_recorded_and_compared(tmp_path):
    assert buglab.record(train, tmp_path / "new folder/train.trace").steps == 5
    result = buglab.diff("new folder/train.trace", functools.partial(train, lr=0.2))
    assert (result.same, result.first_step) == (False, 1)


def test_a_result_prints_as_the_command_does_and_cannot_pass_by_accident(cli, faulty):
    faulty()
    result = buglab.check("-m train", steps=4)
    assert f"{result}\n" == cli("check", "-m", "train", "--steps", "4").out
    with pytest.raises(TypeError, match="clean"):
        bool(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.steps = 0


@pytest.mark.parametrize(
    ("target", "options", "said"),
    [
        (3, {}, "expected a path"),
        (train, {"args": ["1"]}, "functools.partial"),
        ("train.py", {"args": "--epochs 1"}, "must be a list"),
        ("train.py", {"ignore": "clip-after-step"}, "must be a list"),
        ("train.py", {"steps": 2.5}, "whole number"),
    ],
)
def test_a_bad_argument_is_a_usage_error(write_script, target, options, said):
    write_script("pass\n")
    with pytest.raises(buglab.UsageError, match=said):
        buglab.check(target, **options)
