import pytest

from buglab.commands.suppression import pragmas_in

IGNORE = "  # buglab: ignore[clip-after-step]"


def test_a_comment_on_the_line_suppresses_and_is_counted(cli, faulty):
    faulty(comment=IGNORE)
    done = cli("check", "train.py", "--format", "json")
    assert (done.code, done.json["suppressed"]) == (0, 1)


def test_a_comment_on_a_related_line_suppresses(cli, faulty):
    faulty(("optimizer.step()", f"optimizer.step(){IGNORE}"))
    assert cli("check", "train.py").code == 0


def test_a_comment_on_another_line_does_not(cli, faulty):
    faulty(("import torch\n", f"import torch{IGNORE}\n"))
    assert cli("check", "train.py").code == 1


def test_pyproject_and_the_flag_suppress_everywhere(cli, faulty, tmp_path):
    faulty(name="src/train.py")
    assert cli("check", "src/train.py", "--ignore", "clip-after-step").code == 0
    (tmp_path / "pyproject.toml").write_text('[tool.buglab]\nignore = ["clip-after-step"]\n')
    assert cli("check", "src/train.py").code == 0


@pytest.mark.parametrize(
    ("source", "covered"),
    [
        ("a = 1\nf(\n    a,  # buglab: ignore[x]\n)\nb = 2\n", [[2, 3, 4]]),
        ("for a in b:  # noqa  # buglab: ignore[x, y]\n    f(a)\n", [[1]]),
        ("if a:\n    f(a)\ng()  # buglab: ignore[x]", [[3]]),
        ("# buglab: ignore[x]\nf()\n", [[1]]),
        ("a = '# buglab: ignore[x]'\n", []),
    ],
)
def test_a_comment_covers_its_own_statement_and_no_more(source, covered):
    assert [list(pragma.covers) for pragma in pragmas_in(source)] == covered


def test_a_misspelt_rule_in_a_helper_module_names_the_nearest(cli, loop, write_script):
    loop(before="import helper\n", after="helper.show()\n")
    write_script("def show():\n    print(1)  # buglab: ignore[clip-afer-step]\n", "helper.py")
    done = cli("check", "train.py")
    assert done.code == 2
    assert "helper.py:2: unknown rule 'clip-afer-step'; the nearest" in done.err
    assert "clip-after-step" in done.err


def test_a_comment_must_name_a_rule(cli, faulty):
    faulty(comment="  # buglab: ignore")
    assert "train.py:13: name the rule" in cli("check", "train.py").err


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('ignore = ["clip_after_step"]', "clip-after-step"),
        ('ignore = "clip-after-step"', "must be a list"),
        ("ignores = []", "unknown setting 'ignores'"),
        ("ignore = [", "cannot read pyproject.toml"),
    ],
)
def test_a_bad_table_is_a_usage_error(cli, write_script, table, said):
    write_script("pass\n")
    write_script(f"[tool.buglab]\n{table}\n", "pyproject.toml")
    done = cli("check", "train.py")
    assert done.code == 2
    assert said in done.err


def test_ignoring_one_finding_does_not_hide_a_loss_that_is_not_finite(cli, faulty):
    faulty(("model(x), y)\n    loss.b", "model(x), y / (step != 4))\n    loss.b"))
    [cause] = cli("check", "train.py", "--format", "json").json["findings"]
    assert [each["rule"] for each in cause["consequences"]] == ["loss-not-finite"]

    done = cli("check", "train.py", "--ignore", cause["rule"], "--format", "json")
    assert done.code == 1
    assert [each["rule"] for each in done.json["findings"]] == ["loss-not-finite"]

    done = cli("check", "train.py", "--ignore", "loss-not-finite", "--format", "json")
    assert [each["consequences"] for each in done.json["findings"]] == [[]]
