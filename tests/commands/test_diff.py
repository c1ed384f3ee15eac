import pytest

FASTER = ("lr=0.1", "lr=0.2")
ROUNDED = ("loss.backward()", "(loss * 3).div(7).mul(7 / 3 + 3e-7).backward()")
TIMED = "import time\nprint(f'took {time.perf_counter() - start:.6f} s in {__file__}')\n"
START = "import time\nstart = time.perf_counter()\n"
ENTROPY = ("torch.randn(16, 1)", "torch.randn(16, 1) + __import__('secrets').randbits(30) / 2**28")


@pytest.fixture
def diff(cli):
    return lambda *words: cli("diff", "old.py", "new.py", "--format", "json", *words)


def test_a_refactor_is_the_same_after_one_run_of_each(diff, loop, jobs):
    loop(name="old.py")
    loop(("optimizer", "opt"), name="new.py", after="print('done')\n")
    done = diff()
    assert done.code == 0
    assert {"same": True, "first_step": None, "cause": None}.items() <= done.json.items()
    assert (done.json["steps"], done.json["evaluations"], len(jobs)) == (6, 1, 2)


def test_a_change_is_shown_with_its_step_and_both_values(cli, loop):
    loop(name="old.py")
    loop(FASTER, name="new.py")
    done = cli("diff", "old.py", "--timeout", "100", "new.py")
    assert done.code == 1
    assert done.out.startswith("step 1: ")
    assert "  old:  0.1" in done.out and "  new:  0.2" in done.out
    assert "new.py differs from old.py, first at step 1" in done.out


def test_rounding_is_the_same_unless_exact(diff, loop):
    loop(name="old.py")
    loop(ROUNDED, name="new.py")
    assert diff().json["rounding_from"] is not None
    assert diff("--exact").code == 1


def test_a_finding_that_only_new_has_is_listed_but_is_no_difference(diff, loop, faulty):
    loop(name="old.py")
    faulty(name="new.py")
    done = diff()
    assert done.code == 0
    assert [(f["rule"], f["file"]) for f in done.json["findings"]] == [
        ("clip-after-step", "new.py")
    ]


def test_a_finding_that_both_have_is_not_listed(diff, faulty):
    faulty(name="old.py")
    faulty(("model", "net"), name="new.py", before="import math\n")
    assert diff().json["findings"] == []


def test_printed_timings_and_names_are_no_difference(diff, loop):
    loop(name="old.py", before=START, after=TIMED)
    loop(name="new.py", before=START, after=TIMED)
    assert diff().code == 0


def test_a_changed_metric_is_a_difference_beside_timings(diff, loop):
    loop(name="old.py", before=START, after=TIMED)
    loop(("{score:", "{score / 2:"), name="new.py", before=START, after=TIMED)
    done = diff()
    assert done.code == 1
    assert all("took" not in each["new"] for each in done.json["differences"])


def test_a_script_with_a_time_budget_still_counts_as_repeating(diff, loop):
    budget = (
        "    optimizer.step()\n",
        "    optimizer.step()\n    time.sleep(0.02)\n"
        "    if time.perf_counter() - start > 50:\n        break\n",
    )
    loop(budget, name="old.py", before=START)
    loop(budget, FASTER, name="new.py", before=START)
    assert diff().code == 1


def test_an_old_that_does_not_repeat_cannot_be_judged(diff, loop):
    loop(ENTROPY, name="old.py")
    loop(ENTROPY, name="new.py")
    done = diff()
    assert done.code == 3
    assert "old.py does not repeat" in done.json["error"]
    assert "likely source: " in done.json["error"]


def test_a_scripts_own_noise_is_never_taken_for_rounding(diff, loop):
    """Each run has other targets, and the nudged control strays the furthest."""
    workspace = "__import__('sys').modules['buglab.execution.worker.workspace']._entered[0]"
    nudged = f"bool({workspace}.job.watch.nudge)"
    noise = f"__import__('secrets').randbits(30) / 2**30 * (1 + 99 * ({nudged}))"
    for name in ("old.py", "new.py"):
        loop(("y)\n    loss.back", f"y + {noise})\n    loss.back"), ("0.1", "1e-3"), name=name)
    done = diff()
    assert done.code == 3 and "old.py does not repeat" in done.json["error"]


def test_new_crashing_is_a_difference_and_old_crashing_is_not_judged(cli, diff, loop):
    loop(name="old.py")
    loop(("    loss.backward()", "    loss.backward()\n    assert step < 2, 'boom'"), name="new.py")
    done = diff()
    assert (done.code, done.json["cause"], done.json["first_step"]) == (1, "crash", 3)
    assert done.json["differences"][0]["new_location"]["line"] == 12
    assert "AssertionError: boom" in done.out
    assert cli("diff", "new.py", "old.py").code == 3


def test_the_page_of_a_crash_does_not_call_other_weights_identical(diff, loop, tmp_path):
    loop(name="old.py")
    loop(FASTER, name="new.py", after="raise ValueError\n")
    assert diff("--out", str(tmp_path / "page.html")).json["cause"] == "crash"
    assert "weights are bit-identical" not in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("edit", "title"), [(FASTER, "Learning rate"), (("{score:", "{score / 2:"), "“score”")]
)
def test_the_page_leads_with_the_chart_that_shows_the_change(diff, loop, tmp_path, edit, title):
    loop(name="old.py")
    loop(edit, name="new.py")
    assert diff("--out", "page.html").code == 1
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.partition("</figcaption>")[0].endswith(title)
    assert edit[1] in page.partition("<ins>")[2].partition("</ins>")[0]


@pytest.mark.slow
def test_new_hanging_where_old_was_quick_is_a_difference(diff, loop):
    loop(name="old.py")
    loop(name="new.py", after="import time\ntime.sleep(600)\n")
    done = diff("--timeout", "5")
    assert (done.code, done.json["cause"], done.json["first_step"]) == (1, "crash", 6)


def test_after_rounding_a_new_finding_is_a_difference_unless_suppressed(diff, loop, faulty):
    loop(name="old.py")
    faulty(ROUNDED, name="new.py")
    assert diff().code == 1
    faulty(ROUNDED, name="new.py", comment="  # buglab: ignore[clip-after-step]")
    done = diff()
    assert (done.code, done.json["suppressed"]) == (0, 1)


def test_new_not_training_is_a_difference_and_neither_is_not_judged(cli, diff, loop, write_script):
    loop(name="old.py")
    write_script("print('hello')\n", "new.py")
    assert diff().code == 1
    assert cli("diff", "new.py", "new.py").code == 3


def test_modules_and_scripts_keep_their_order(cli, loop):
    loop(name="old.py")
    loop(name="new.py")
    report = cli("diff", "-m", "old", "new.py", "--format", "json").json
    assert (report["old"], report["new"]) == ("-m old", "new.py")


@pytest.mark.parametrize("out", ["old.py", "old.py/page.html", "."])
def test_a_bad_page_path_is_refused_before_anything_runs(diff, loop, jobs, out):
    loop(name="old.py")
    loop(name="new.py")
    assert (diff("--out", out).code, jobs) == (2, [])


SAVING = "w = model[0].weight.detach()\ntorch.save({}, 'out.pt')\n"
SAVED = "{'weights': w, 'average': 0.9 * w, 'order': x[:, 0].argsort()}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "code"),
    [
        ("{'weights': 0.9 * w, 'average': w, 'order': x[:, 0].argsort()}", 1),
        ("{'weights': w, 'average': 0.9 * w, 'order': x[:, 0].argsort().flip(0)}", 1),
        ("{'order': x[:, 0].argsort(), 'average': 0.9 * w, 'weights': w}", 0),
        ("{'model': w, 'ema': 0.9 * w, 'rows': x[:, 0].argsort()}", 1),
    ],
    ids=["swapped", "shuffled", "reordered", "renamed"],
)
def test_a_saved_file_is_more_than_the_sum_of_its_values(cli, loop, saved, code):
    loop(name="old.py", after=SAVING.format(SAVED))
    loop(name="new.py", after=SAVING.format(saved))
    done = cli("diff", "old.py", "new.py")
    assert done.code == code and ("out.pt" in done.out) == bool(code)
