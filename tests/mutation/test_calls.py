import pytest

from buglab.source.edits import drop_keyword, rewrite_as, set_keyword
from buglab.source.file import SourceFile
from buglab.source.rewrite import rewrite
from buglab.source.syntax import calls_within


def edited(code, edit):
    file = SourceFile("train.py", code.encode())
    return rewrite(file, [edit(file, calls_within(file, file.module)[0])]).data.decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(a)", "f(a, k=2)"),
        ("f(a, k=1, b=3)", "f(a, k=2, b=3)"),
        ("f(a, 1)", "f(a, 2)"),
        ("f(*a, 1)", "f(*a, 1, k=2)"),
    ],
)
def test_set_keyword_changes_an_argument_or_adds_it(before, after):
    assert edited(before, lambda file, call: set_keyword(file, call, "k", "2", 1)) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(a, k=1)", "f(a)"),
        ("f(a, 1, b=3)", "f(a, b=3)"),
        ("f(a, b=3)", "f(a, b=3)"),
        ("f(\n    a,\n    k=1,\n)", "f(\n    a,\n)"),
    ],
)
def test_drop_keyword_keeps_the_other_arguments_and_their_layout(before, after):
    assert edited(before, lambda file, call: drop_keyword(file, call, "k", 1)) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(y[0])", "f(y[0].flip(0))"),
        ("f(y + 1)", "f((y + 1).flip(0))"),
        ("f(y\r\n  .long())\r\n", "f(y\r\n  .long().flip(0))\r\n"),
    ],
)
def test_a_template_brackets_its_operand_only_where_needed(before, after):
    def flip(file, call):
        return rewrite_as(file, call.args[0].value, "{old}.flip(0)")

    assert edited(before, flip) == after
