"""All that a run prints and writes is accounted for, and what is not compared is named."""

import random
import subprocess
from pathlib import Path

import pytest

import buglab
from buglab.comparison.series import Value, positions_of_means
from buglab.errors import CannotJudge

pytestmark = pytest.mark.slow

START = """\
import csv, datetime, json, logging, os, pickle, shutil, socket, sqlite3, subprocess, sys
import tempfile, time
import numpy as np
start = time.perf_counter()
"""
OUT = "out = model(x).detach()\nlabels = (out[:, 0] > out.median()).long().tolist()\n"
EACH_STEP = "    optimizer.step()\n"


@pytest.fixture
def diff(loop):
    """Compare a loop that ends with `after` with the same loop after one edit to its text."""

    def run(after, edit, before="", each="", **options):
        parts = START + before, EACH_STEP + each, OUT + after + "\n"
        assert edit[0] in "".join(parts)
        for name, (top, step, end) in {
            "old.py": parts,
            "new.py": [part.replace(*edit) for part in parts],
        }.items():
            loop((EACH_STEP, step), name=name, before=top, after=end)
        return buglab.diff("old.py", "new.py", **options)

    return run


def dump(value, name="out.json"):
    return f"json.dump({value}, open({name!r}, 'w'))"


CSV = "csv.writer(open('p.csv', 'w')).writerows([('id', 'label')] + [*enumerate(labels)])"
CHECKPOINT = "torch.save({'model': model.state_dict(), 'classes': ['a', 'b'], 'epoch': 3}, 'm.pt')"
STAMPED = (
    "folder = time.strftime('runs/%b%d_%H-%M-%S')\nos.makedirs(folder)\n"
    "json.dump({'at': time.ctime(), 'score': score}, open(f'{folder}/m.json', 'w'))"
)
SQLITE = (
    "db = sqlite3.connect('r.db')\ndb.execute('create table runs (at, score)')\n"
    "db.execute('insert into runs values (?, ?)', (time.time(), score))\ndb.commit()"
)
BY_NAME = "csv.writer(open('k.csv', 'w')).writerows([('t', time.time() - start), ('s', score)])"
CHANGES = {
    "a number among huge ones": (dump("[1e9, 2e9, score]"), (", score]", ", -score]"), "out.json"),
    "a column that also holds the time": (BY_NAME, (", score)", ", -score)"), "k.csv"),
    "a database that also holds the time": (SQLITE, ("), score)", "), -score)"), "score' in r.db"),
    "an array's order": ("np.save('a', out.numpy())", ("numpy()", "numpy()[::-1]"), "a.npy"),
    "an array in an archive": ("np.savez('a', e=out - y)", ("out - y", "out + y"), "'e' in a.npz"),
    "a lost key": (CHECKPOINT, (", 'epoch': 3", ""), "'epoch' in m.pt"),
    "strings in a checkpoint": (CHECKPOINT, ("'a', 'b'", "'b', 'a'"), "'classes[]' in m.pt"),
    "a renamed key": (CHECKPOINT, ("'model'", "'net'"), "'model' in m.pt"),
    "the first rows": (CSV, ("(labels)]", "(labels)][4:]"), "'id' in p.csv"),
    "every other row": (CSV, ("(labels)]", "(labels)][1::2]"), "'id' in p.csv"),
    "an object of the script's": (
        "class Held: pass\nheld = Held()\nheld.out = out\npickle.dump(held, open('h.pkl', 'wb'))",
        ("= out\n", "= -out\n"),
        "'out' in h.pkl",
    ),
    "safetensors": (
        "from safetensors.torch import save_file\nsave_file({'x': x}, 'w.safetensors')",
        ("'x': x", "'x': -x"),
        "'x' in w.safetensors",
    ),
    "bytes": ("open('p.png', 'wb').write(b'\\0one')", ("one", "two"), "p.png"),
    "a list of labels": (
        "open('l.txt', 'w').write('cat\\ndog\\n')",
        ("cat\\ndog", "dog\\ncat"),
        "l.txt",
    ),
    "a label more": ("open('l.txt', 'w').write('cat\\ndog\\n')", ("cat", "ant\\ncat"), "l.txt"),
    "a longer row": ("print(*labels, file=open('p.txt', 'w'))", ("*labels", "*labels, 0"), "p.txt"),
    "a table of labels": (dump("{'cat': 0, 'dog': 1}"), ("0, 'dog': 1", "1, 'dog': 0"), "'cat'"),
    "a copy": (CHECKPOINT + "\nshutil.copy2('m.pt', 'b.pt')", ("shutil.copy2", "print"), "b.pt"),
    "a deleted file": (
        "with tempfile.TemporaryDirectory() as d:\n    np.savetxt(d + '/o.txt', out)",
        ("', out", "', -out"),
        "o.txt",
    ),
    "a file that is now deleted": (
        dump("score") + "\npass",
        ("pass", "os.remove('out.json')"),
        "out",
    ),
    "a file outside the project": (dump("score", "../o.json"), ("(score", "(-score"), "o.json"),
    "a folder named by the clock": (STAMPED, (": score", ": -score"), "'score' in runs/"),
    "a long column": (
        dump("out.repeat(999, 1).flatten().tolist()"),
        ("out.r", "out.flip(0).r"),
        "out",
    ),
    "an unfinished line": ("print(score, end='')", ("(score", "(-score"), "a printed line"),
    "an overwritten line": (
        "print(score, end='\\r')\nprint('done')",
        ("(score", "(-score"),
        "line",
    ),
    "a subprocess's line": ("os.system(f'echo {score}')", ("{score", "{-score"), "other output"),
    "a line that vanishes": ("print('mean', out.mean().item())", ("print", "slice"), "line"),
    "predicted words": ("print(*('yn'[n] for n in labels))", ("'yn'", "'ny'"), "a printed line"),
    "swapped labels": (
        "print('a', score, 'b', -score)",
        ("'a', score, 'b'", "'b', score, 'a'"),
        "line",
    ),
}
REFACTORS = {
    "the time in a column of results": (BY_NAME, ("- start", "- start + 9")),
    "the time in a database": (SQLITE, ("time.time()", "time.time_ns()")),
    "another name and type": ("np.save('a', out)", ("'a', out", "'b', out.double() * (1 + 1e-7)")),
    "an added key": (CHECKPOINT, ("'epoch'", "'optimizer': optimizer.state_dict(), 'epoch'")),
    "an atomic save": (CHECKPOINT, ("'m.pt')", "'m.tmp'); os.replace('m.tmp', 'm.pt')")),
    "a folder named by the clock": (STAMPED, ("'at'", "'took': time.time() - start, 'at'")),
    "a setting": ("keep = 2\n" + dump("{'keep': keep, 'score': score}"), ("= 2", "= 3")),
    "a counter from one": (
        "for n in range(3): print('row', n, out[n, 0].item())",
        ("', n,", "', n + 1,"),
    ),
    "a version": ("print('lib 4.51.0', score)", ("4.51", "4.100")),
    "a percentage": (
        "print(f'error {score / 9:.4f}')",
        ("error {score / 9:.4f}", "e={score / 9:.2%}"),
    ),
    "a timing in a report": (
        "open('r.txt', 'w').write(f'score {score}\\n')",
        ("f'score", "f'took {time.perf_counter() - start}\\nscore"),
    ),
}


@pytest.mark.parametrize(("after", "edit", "detail"), CHANGES.values(), ids=CHANGES)
def test_a_changed_output_is_a_difference(diff, jobs, after, edit, detail):
    result = diff(after, edit)
    assert not result.same and detail in result.differences[0].detail, str(result)
    assert len([job for job in jobs if not job.witnesses]) <= 4


@pytest.mark.parametrize(("after", "edit"), REFACTORS.values(), ids=REFACTORS)
def test_a_harmless_change_to_an_output_is_the_same(diff, after, edit):
    result = diff(after, edit)
    assert result.same, str(result)


@pytest.mark.parametrize("level", ["landlock", "python"])
def test_files_are_read_without_overlays_too(diff, monkeypatch, level):
    monkeypatch.setenv("BUGLAB_ISOLATION", level)
    for name in ("strings in a checkpoint", "a deleted file", "safetensors"):
        after, edit, detail = CHANGES[name]
        assert detail in diff(after, edit).differences[0].detail


def test_equal_outputs_cost_no_further_run(diff, jobs):
    assert diff(f"{CHECKPOINT}\n{CSV}\npass", ("pass", "print('more', 1)")).same
    assert len(jobs) == 2


EVERY = "    if (step + 1) % 1 == 0:\n        "
SERIES = {
    "printed": ("", "print('loss', loss.item())", ""),
    "a running mean": ("seen = []\n", "print('loss', sum(seen) / len(seen)); seen = []", ""),
    "a log": ("logging.basicConfig(filename='t.log')\n", "logging.error('%f', loss.item())", ""),
    "a table": ("", "print(step, loss.item(), sep=',', file=open('t.csv', 'a'))", ""),
    "a history": ("seen, all = [], []\n", "all.append({'loss': loss.item()})", dump("all")),
    "checkpoints": ("", "torch.save(model.state_dict(), f'm{step}.pt')", ""),
}


@pytest.mark.parametrize(("before", "each", "after"), SERIES.values(), ids=SERIES)
def test_a_series_may_be_reported_less_often_but_may_not_stop(diff, before, each, after):
    each = "    seen.append(loss.item())\n" * ("seen" in each) + EVERY + each + "\n"
    result = diff(after, ("% 1", "% 3"), before, each)
    assert result.same, str(result)
    assert not diff(after, ("% 1 == 0", "< 5"), before, each).same


def test_running_means_whose_windows_do_not_divide_are_compared_where_both_end(diff):
    each = "    seen.append(loss.item())\n    if (step + 1) % 2 == 0:\n"
    each += "        print('loss', sum(seen) / len(seen)); seen = []\n"
    assert diff("", ("% 2", "% 3"), "seen = []\n", each).same
    wrong = "% 2 == 0:\n        print('loss', ", "% 3 == 0:\n        print('loss', 1.01 * "
    assert not diff("", wrong, "seen = []\n", each).same


def test_a_last_running_mean_that_lies_in_no_group_is_not_taken_on_trust():
    def means(size):
        return [Value(f"{start + (size - 1) / 2:.3f}", 0) for start in range(0, 161 - size, size)]

    assert positions_of_means(means(50)[:2], means(20)[:5])
    assert not positions_of_means([*means(50)[:2], Value("999.000", 0)], means(20))


HITS = "hits = (out.abs() > 1e9).sum().item() + 4\n"  # the same whatever the weights are


@pytest.mark.parametrize(
    ("shown", "edit"),
    [
        ("print(f'accuracy {hits / 8:.2f}')", ("/ 8", "/ 16")),
        ("print(f'accuracy {hits / 8:.2f}')", ("accuracy {hits / 8", "top: {hits / 16")),
        ("print(f'accuracy {hits / 40}')", ("/ 40", "/ 8")),  # it was equal to the learning rate
        ("print('correct', hits)", ("+ 4", "+ 3")),
        ("logging.basicConfig(filename='t.log')\nlogging.error('%f', hits / 8)", ("/ 8", "/ 16")),
    ],
)
def test_a_coarse_result_that_scrambling_leaves_alone_is_no_pass(diff, shown, edit):
    with pytest.raises(CannotJudge, match=r"too coarse.*--ignore printed"):
        diff(HITS + shown, edit)


def test_the_printed_size_of_a_checkpoint_that_has_gained_a_key_is_no_result(diff):
    after = "torch.save({'model': model.state_dict()}, 'm.pt')\n"
    after += "print(f'saved {os.path.getsize(\"m.pt\") / 1e3:.2f} kB')"
    assert diff(after, ("{'model'", "{'rows': x, 'model'")).same


def test_a_coarse_result_may_be_reworded_and_a_setting_beside_it_may_change(diff, loop):
    after = f"keep = 0.3\n{HITS}print(f'accuracy {{hits / 8}}, share {{keep}}')\n"
    assert diff(after, ("accuracy", "top-1:")).same
    rate = "print('rate', optimizer.param_groups[0]['lr'], score)"
    assert diff(rate, ("optimizer.param_groups[0]['lr'], ", "")).same
    buglab.record(loop(before=START, after=OUT + after), "old.trace")
    assert buglab.diff(
        "old.trace", loop(before=START, after=OUT + after.replace("0.3", "0.7"))
    ).same
    with pytest.raises(CannotJudge, match="too coarse"):
        buglab.diff("old.trace", loop(before=START, after=OUT + after.replace("/ 8", "/ 16")))


@pytest.mark.parametrize(
    "use",
    [
        "torch.save(average, 'ema.pt')",
        "print(sum(each.sum().item() for each in average.values()))",
        "model.load_state_dict(average)\nwith torch.no_grad():\n    model(x).sum().item()",
    ],
)
def test_an_average_in_a_dictionary_is_compared_wherever_it_is_used(diff, use):
    each = "    for key, now in model.state_dict().items():\n"
    each += "        average[key] = average.get(key, now.clone()).lerp(now, 0.25)\n"
    assert not diff(use, ("0.25", "0.75"), "average = {}\n", each).same


def test_a_longer_period_may_miss_the_last_value_but_not_the_last_evaluation(loop):
    evaluate = "    with torch.no_grad():\n        val = model(x[:4]).mean().item()\n"
    show = "    print('val', val)\n"
    ending = "model.eval()" + loop().read_text().partition("model.eval()")[2]

    def write(name, each):
        return loop((EACH_STEP, EACH_STEP + each), (ending, ""), name=name)

    old, skip = write("old.py", evaluate + show), "    if step % 2:\n        continue\n"
    assert buglab.diff(old, write("new.py", evaluate + skip + show)).same
    assert not buglab.diff(old, write("new.py", skip + evaluate + show)).same


def test_a_series_that_shares_no_step_cannot_be_compared_unless_ignored(diff):
    each = "    if step % 2 == 0:\n        print('loss', loss.item())\n"
    with pytest.raises(CannotJudge, match=r'"loss .*never report.*--ignore printed'):
        diff("", ("== 0", "== 1"), each=each)
    assert diff("", ("== 0", "== 1"), each=each, ignore=["printed"]).same


def test_tensorboards_scalars_and_histograms_are_compared_and_a_timing_is_not(diff):
    after = """\
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter() as writer:
    writer.add_scalar("layer.0/score", score * 1, 6, new_style=True)
    writer.add_scalar("seconds", time.perf_counter() - start, 6)
    writer.add_histogram("out", out + 0, 6)"""
    [difference] = diff(after, ("* 1", "* 2")).differences
    assert "TensorBoard" in difference.detail and "add_scalar" in difference.new_location.source
    assert diff(after, ("+ 0", "+ 1")).differences[0].detail == "'out[]' in <TensorBoard>"


def test_an_argument_that_is_shown_again_is_no_result_but_an_equal_number_is(loop):
    after = "json.dump({'%s': int(sys.argv[2])}, open('run.json', 'w'))\n"
    sides = {"old_args": ["--num-workers", "0"], "new_args": ["--num-workers", "2"]}
    assert buglab.diff(loop(before=START, after=after % "num_workers"), **sides).same
    assert not buglab.diff(loop(before=START, after=after % "errors"), **sides).same


def test_what_was_left_out_is_named(diff):
    after = "print('took', time.perf_counter() - start)\nprint('workers', 2)\npass"
    noise, setting, added = diff(after, ("2)\npass", "4)\nprint('more', 1)")).uncompared
    assert "varies" in noise and '"took ' in noise
    assert '"workers 2"' in setting and '"more 1"' in added


def test_a_file_that_a_stopped_run_was_writing_is_compared(diff):
    each = "    print('loss', loss.item() * 1, file=log)\n"
    result = diff("", ("* 1", "* 2"), "log = open('log.txt', 'w')\n", each, steps=3)
    assert result.differences[0].detail == "a line of log.txt"


def test_a_baseline_stores_what_is_noise_and_what_is_a_result(loop, jobs):
    after = f"token = 'secret'\nprint('lib 4.51.0')\n{STAMPED}\n"
    buglab.record(loop(before=START, after=after), "old.trace")
    assert "secret" not in Path("old.trace").read_text()
    assert not buglab.record("train.py", "old.trace").changed
    jobs.clear()
    assert buglab.diff("old.trace", loop(before=START, after=after.replace("51", "52"))).same
    assert len(jobs) == 1
    wrong = loop(before=START, after=after.replace(": score", ": -score"))
    assert not buglab.diff("old.trace", wrong).same


def test_a_pickle_is_read_without_running_its_code(diff, tmp_path):
    after = """\
class Loud:
    def __reduce__(self):
        return sys.exit, (int(score * 1000),)
pickle.dump(Loud(), open('loud.pkl', 'wb'))"""
    assert "loud.pkl" in diff(after, ("1000", "2000")).differences[0].detail


def test_a_failure_to_read_the_files_is_no_pass(diff):
    broken = "sys.modules['buglab.execution.worker.file_formats'].read = None\n"
    with pytest.raises(CannotJudge, match="failed to read"):
        diff(broken + CHECKPOINT, ("'a', 'b'", "'b', 'a'"))


def test_an_unreadable_file_that_changes_on_every_run_is_no_pass(diff):
    after = "open('r.bin', 'wb').write(b'\\0%f %f' % (time.time(), score))"
    with pytest.raises(CannotJudge, match=r"r\.bin, which changes on every run"):
        diff(after, (", score", ", -score"))
    assert diff(after, (", score", ", -score"), ignore=["checkpoint"]).same


def test_the_date_in_a_pdf_does_not_hide_its_contents(diff):
    pytest.importorskip("matplotlib")
    after = "from matplotlib.figure import Figure\nf = Figure()\nf.text(0, 0, score)\n"
    after += "f.savefig('f.pdf')\npass"
    assert diff(after, ("pass", "print('saved')")).same
    assert "f.pdf" in diff(after, ("0, score", "0, -score")).differences[0].detail


def test_a_saved_commit_hash_branch_and_host_name_are_no_difference_from_a_baseline(loop):
    def commit():
        identity = "-c", "user.name=a", "-c", "user.email=a@example.com"
        subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "a"], check=True)

    after = """\
rev = subprocess.check_output(['git', 'rev-parse', 'HEAD'], text=True).strip()
branch = subprocess.check_output(['git', 'branch', '--show-current'], text=True).strip()
json.dump({'branch': branch, 'from': f'{branch}@{rev}'}, open('b.json', 'w'))
json.dump({'rev': rev, 'on': socket.gethostname(), 'score': score}, open('r.json', 'w'))
open('r.txt', 'w').write(f'built from {rev[:8]}, score {score}\\n')
torch.save({'name': f'run-g{rev[:7]}', 'model': model.state_dict()}, 'm.pt')
"""
    elsewhere = "socket.gethostname = lambda: 'another-host.example.com'\n"
    script = loop(before=START + elsewhere, after=after)
    subprocess.run(["git", "init", "-q"], check=True)
    commit()
    buglab.record(script, "old.trace")
    commit()
    for checkout in (["--detach"], ["-b", "feature/x"]):
        subprocess.run(["git", "checkout", "-q", *checkout], check=True)
        assert buglab.diff("old.trace", loop(before=START, after=after)).same
    wrong = ("'rev': rev", "'rev': rev[::-1]"), ("score {score", "score {-score")
    for edit in (*wrong, ("': branch", "': 'other'")):
        assert not buglab.diff("old.trace", loop(before=START, after=after.replace(*edit))).same


def test_many_files_and_a_large_checkpoint_make_a_small_baseline(loop):
    after = """\
os.mkdir('rows')
for n in range(1500):
    open(f'rows/{n}.txt', 'w').write(str(n * score))
torch.save({'big': torch.ones(2**22) * score}, 'big.pt')
"""
    buglab.record(loop(before=START, after=after), "old.trace")
    assert Path("old.trace").stat().st_size < 50_000
    wrong = loop(before=START, after=after.replace("n * score", "n * score * (n != 700)"))
    assert "rows/*" in buglab.diff("old.trace", wrong).differences[0].detail


# Each reports `result`, and has a place for something more.
WAYS = [
    "print(f'final:{result:.4f}', MORE)",
    "print('x' * 5000, round(result, 5), MORE, end='')",
    "logging.basicConfig(format='%(asctime)s %(message)s')\nlogging.error('%.4f %s', result, MORE)",
    "logging.basicConfig(filename='run.log', format='%(asctime)s %(message)s')\n"
    "logging.error('%s', MORE)\nlogging.error('result %.4f', result)",
    "from tqdm import tqdm\nfor _ in (bar := tqdm(range(3), leave=False)):\n"
    "    bar.set_postfix(result=result, more=MORE)",
    "json.dump({'result': result} | EXTRA, open('r.json', 'w'))",
    "row = {'result': result} | EXTRA\ncsv.writer(open('r.csv', 'w')).writerows(zip(*row.items()))",
    "pickle.dump({'result': [result]} | EXTRA, open('r.pkl', 'wb'))",
    "np.savez('r.npz', result=[result], **EXTRA)",
    "torch.save({'model': model.state_dict(), 'result': result} | EXTRA, 'r.pt')",
]
WRONG = ["score * 1.01", "-score", "0.5", "loss.item()", "float('nan')"]
HARMLESS = ["time.perf_counter() - start", "torch.__version__", "'saved'", "time.ctime()"]


@pytest.mark.parametrize("seed", range(len(WAYS)))
def test_a_wrong_result_never_passes_and_an_addition_never_fails(loop, cli, seed):
    rng = random.Random(seed)
    quiet = [way for way in WAYS if "logging" not in way or "logging" not in WAYS[seed]]
    way, other = WAYS[seed], rng.choice([each for each in quiet if each != WAYS[seed]])

    def write(name, result="score", more=None):
        after = f"MORE, EXTRA = {more or repr('')}, {f'dict(more=str({more}))' if more else {}}\n"
        after += f"result = score\n{other}\nresult = {result}\n{way}\n"
        loop(name=name, before=START, after=after + f"print('note', {more})\n" * bool(more))

    write("old.py")
    old = "old.py"
    if rng.random() < 0.5:
        old = "old.trace"
        assert cli("record", "old.py", "--out", old).code == 0
    write("new.py", more=rng.choice(HARMLESS))
    done = cli("diff", old, "new.py")
    assert done.code == 0, done.out + done.err
    write("new.py", rng.choice(WRONG), rng.choice([None, *HARMLESS]))
    done = cli("diff", old, "new.py")
    assert done.code == 1, done.out + done.err
