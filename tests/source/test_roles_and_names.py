import subprocess
import sys

import pytest

from buglab.source.file import SourceFile, statements_in
from buglab.source.roles import applies_gradient
from buglab.source.syntax import imported_name


def last_statement(code):
    file = SourceFile("train.py", f"{code}\n".encode())
    return file, statements_in(file.module)[-1]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("w -= lr * w.grad", True),
        ("w.data += -lr * w.grad.data", True),
        ("w.data.add_(w.grad, alpha=-lr)", True),
        ("w -= lr * w.grad / w.grad.norm()", True),
        ("total += w.grad.norm()", False),
        ("total += (w.grad**2).sum()", False),
        ("w.grad /= 2", False),
        ("w.grad.data.zero_()", False),
        ("print(w.grad)", False),
    ],
)
def test_a_manual_update_is_told_from_other_uses_of_a_gradient(code, expected):
    assert applies_gradient(*last_statement(code)) is expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import torch.nn\ntorch.nn.Linear(1, 1)", "torch.nn.Linear"),
        ("import torch.nn as layers\nlayers.Linear(1, 1)", "torch.nn.Linear"),
        ("from torch.nn import Linear as Dense\nDense", "torch.nn.Linear"),
        ("from torch import nn\nnn.Linear(1, 1)(x)", ""),
        ("class Linear: pass\nLinear()", ""),
    ],
)
def test_an_import_has_one_name_however_it_is_spelt(code, expected):
    file, statement = last_statement(code)
    assert imported_name(file, statement.value) == expected


def test_what_the_worker_imports_does_not_load_libcst():
    code = "import sys, buglab.source.formats, buglab.source.coverage_markers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "buglab.source.formats" in loaded
    assert "libcst" not in loaded
