import json
import re

import pytest

TWO_OPTIMIZERS = """
other = torch.optim.SGD(net.parameters(), lr=0.01)
while True:
    opt.zero_grad()
    loss = mse(net(x), y)
    loss.backward()
    clip(net.parameters(), 0.05)
    opt.step()
    other.zero_grad()
    loss = mse(net(x), y)
    loss.backward()
    other.step()
"""


@pytest.mark.slow
def test_the_amp_step_gives_what_a_brute_force_without_buglab_gave(command, tmp_path):
    code, out, _ = command("--loop", "amp", "--steps", "3", "--format", "json")
    document = json.loads(out)
    assert (code, document["format"], document["orders"]) == (0, 1, 5040)
    counts = {verdict: number for verdict, number in document["counts"].items() if number}
    assert counts == {"equivalent": 4, "silent": 52, "crash": 4984}
    amp = document["loops"]["amp"]
    assert (amp["precision"], amp["counts"], amp["mispredicted"]) == ("fp16", document["counts"], 0)
    assert amp["run"] == len(amp["runs"]) == 5040 - amp["inferred"] < 250
    assert len(amp["classes"]) < 20 and len(amp["rules"]) == 6
    assert (tmp_path / "reports/orderings/orderings.json").read_text() == out


@pytest.mark.slow
def test_too_many_statements_are_refused_before_a_long_run_and_the_advice_works(command, script):
    path = script(TWO_OPTIMIZERS)
    source = path.read_bytes()
    code, _, err = command("train.py", "--steps", "100000")
    assert code == 2 and "9 statements, which make 362,880 orders; the limit is 8" in err
    assert re.search(r"--statements \S+", err) and re.search(r"step-2 +train.py:19", err)

    code, out, _ = command("train.py", "--statements", "clip,step-1", "--steps", "4", "--out", "o")
    assert code == 0 and "2 orders: 1 equivalent, 1 silent." in out
    assert "clip before step-1" in out and "4 updates" in out
    assert (path.parent / "o" / "orderings.html").is_file() and path.read_bytes() == source


@pytest.mark.parametrize(
    ("loop", "words", "code", "message"),
    [
        ("", ["--loop", "spirl"], 2, "spiral"),
        ("", ["train.py", "--loop", "amp"], 2, "--loop is for the built-in loops"),
        ("", ["train.py", "--out", "train.py"], 2, "it is a file"),
        ("", ["train.py"], 3, "train.py"),
        ("raise KeyError('gone')", ["-m", "train"], 3, "gone"),
    ],
)
def test_bad_input_is_named_and_writes_no_result(loop, words, code, message, command, script):
    folder = script(loop).parent
    found, out, err = command(*words)
    assert (found, out) == (code, "") and message in err and "buglab itself" not in err
    assert not list(folder.rglob("orderings.*"))
