import shutil
from pathlib import Path

import pytest

from buglab.trace import storage
from buglab.trace.model import Trace

EARLIER = '{"buglab":"trace","format":1}'
BASELINE = Path("train.trace")
CHATTY = """\
import logging, sys, time
logging.basicConfig(format="%(asctime)s %(message)s")
logging.warning("running %s on %s", __file__, sys.argv[1:])
start = time.perf_counter()
"""
TIMED = "print(f'took {time.perf_counter() - start:.6f} s')\n"


@pytest.fixture
def record(cli):
    return lambda *words: cli("record", "train.py", "--out", BASELINE, *words)


def test_a_baseline_passes_its_script_and_fails_a_changed_one(cli, record, loop):
    loop()
    assert "recorded 6 updates and 1 evaluation" in record().out
    assert cli("diff", BASELINE, "train.py", "--exact").code == 0
    assert cli("diff", BASELINE, BASELINE).code == 0
    loop(("lr=0.1", "lr=0.2"))
    assert cli("diff", BASELINE, "train.py").code == 1


def test_a_baseline_matches_wherever_the_project_lies(cli, record, loop, tmp_path, monkeypatch):
    reads_data = CHATTY + "open(sys.argv[1]).close()\n"
    first = loop(name="copy 1/train.py", before=reads_data, after=TIMED).parent
    (first / "data").touch()
    monkeypatch.chdir(first)
    assert record("--", first / "data").code == 0
    assert str(tmp_path) not in BASELINE.read_text()
    monkeypatch.chdir(shutil.move(first, tmp_path / "copy 2"))
    assert cli("diff", BASELINE, "train.py", "--exact").code == 0


def test_recording_again_changes_the_file_only_if_the_run_changed(record, loop):
    loop(before=CHATTY, after=TIMED)
    record()
    before = BASELINE.read_bytes()
    assert "unchanged" in record().out
    assert BASELINE.read_bytes() == before
    loop(("{score:", "{score / 2:"), before=CHATTY, after=TIMED)
    record()
    assert BASELINE.read_bytes() != before


def test_new_runs_with_the_recorded_cap_and_arguments_unless_told(cli, record, loop):
    loop(("lr=0.1", "lr=float(sys.argv[1])"), before="import sys\n")
    record("--steps", "3", "--", "0.05")
    done = cli("diff", BASELINE, "train.py", "--format", "json")
    assert (done.code, done.json["steps"]) == (0, 3)
    assert cli("diff", BASELINE, "train.py", "--", "0.2").code == 1
    for asked, compared in (("2", 2), ("5", 3)):
        done = cli("diff", BASELINE, "train.py", "--steps", asked, "--format", "json")
        assert (done.code, done.json["steps"]) == (0, compared)


def test_under_another_torch_rounding_is_allowed_even_with_exact(cli, record, loop):
    loop()
    record()
    loop(("loss.backward()", "(loss * (1 + 3e-7)).backward()"))
    assert cli("diff", BASELINE, "train.py", "--exact").code == 1
    trace = storage.load(BASELINE)
    trace.environment["torch"] = "1.0.0"
    BASELINE.write_text(storage.dumps(trace))
    done = cli("diff", BASELINE, "train.py", "--exact")
    assert done.code == 0
    assert "torch 1.0.0" in done.out and "rounding" in done.out


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: text[:5], "truncated"),
        (lambda text: "", "not a buglab baseline"),
        (lambda text: text.replace(f'"format":{storage.FORMAT}', '"format":99'), "upgrade buglab"),
    ],
)
def test_a_damaged_or_newer_baseline_is_a_usage_error(cli, loop, jobs, damage, said):
    loop()
    Path("baseline.json").write_text(damage(storage.dumps(Trace())))
    done = cli("diff", "baseline.json", "train.py")
    assert (done.code, jobs) == (2, [])
    assert said in done.err


def test_a_script_that_does_not_repeat_leaves_the_old_baseline(record, loop):
    loop(("lr=0.1", "lr=secrets.randbits(30) / 2**33"), before="import secrets\n")
    BASELINE.write_text(EARLIER)
    done = record()
    assert (done.code, BASELINE.read_text()) == (3, EARLIER)
    assert "does not repeat" in done.err


def test_record_never_overwrites_another_kind_of_file(cli, loop, jobs):
    source = loop().read_text()
    assert cli("record", "train.py", "--out", "train.py").code == 2
    assert (Path("train.py").read_text(), jobs) == (source, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (("", ""), 0),
        (("step, loss.item()", "step + 1, loss.item()"), 0),
        (("step, loss.item()", "step, 0.5"), 1),
        (('npy", outputs', 'npy", outputs[::-1]'), 1),
        (("outputs.std()", "outputs.var()"), 1),
        (("model.state_dict()", "dict(weight=model.weight)"), 1),
    ],
)
def test_a_baseline_of_format_2_compares_what_it_holds_and_names_the_rest(cli, edit, code):
    fixtures = Path(__file__).parents[1] / "trace" / "fixtures"
    Path("train.py").write_text((fixtures / "format_2_outputs.py").read_text().replace(*edit))
    done = cli("diff", fixtures / "format-2-outputs.trace", "train.py")
    assert done.code == code, done.out + done.err
    assert "model.pt, outputs.pkl, which a baseline of format 2 is too old" in done.out
