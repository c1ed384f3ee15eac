import json

import pytest
from execution.jobs import SETUP

from buglab.errors import UsageError
from buglab.execution.target import script_target
from buglab.source.formats import flatten


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *code]})


@pytest.mark.parametrize(
    ("cell", "skipped"),
    [
        ("%matplotlib inline\nx = 1", [1]),
        ("! pip install torch\r\nx = 1", [1]),
        ("!echo it's (odd\nx = 1\n!echo \"", [1, 3]),
        ('!echo """\nx = len("""a""")', [1]),
        ("!wget a \\\n  --to b's\nx = 1", [1, 2]),
        ("files = !ls\nlen?\n??len\nx = 1", [1, 2, 3]),
        ("if True:\n    %env A=b\nx = 1", [2]),
        ("x = (3\n% 2)", []),
        ("x = 3 \\\n% 2", []),
        ("x = int('''\n!not a command\n'''.count('!not'))", []),
        ("%%time\nx = 1", [1]),
        ("%time x = 1", []),
        ("x = %time int('1')", []),
    ],
)
def test_magics_are_skipped_and_python_is_kept(cell, skipped):
    flat, names = flatten(notebook(cell).encode(), "a.ipynb"), {}
    exec(flat.source, names)
    assert (names["x"], flat.skipped) == (1, [(2, line) for line in skipped])


def test_a_notebook_trains_in_its_folder_and_places_are_cells(trace_of, write_script):
    write_script("42", "notes/data.txt")
    cells = (
        "%matplotlib inline",
        "from __future__ import annotations, division\ndef f(x: Later): pass",
        "%%bash\nrm -r 'data",
        SETUP,
        "display(open('data.txt').read())\n%time step()\n1 / 0",
    )
    trace = trace_of(notebook(*cells), "notes/a.ipynb")
    assert (trace.output, trace.steps) == ("42\n", 1)
    assert trace.outcome.stack[-1].place == "notes/a.ipynb:cell 6:3"
    assert "1 / 0" in trace.outcome.traceback
    assert trace.notes == ["skipped magics and shell lines: cell 2:1, cell 4:1, cell 4:2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (notebook("x = 1", "y = 2\ndef (:"), "cell 3:2: syntax error"),
        ('{"cells": [', "not a notebook"),
        ('{"worksheets": []}', "not a notebook"),
        ("[1]", "not a notebook"),
    ],
)
def test_a_broken_notebook_is_refused(write_script, text, cause):
    with pytest.raises(UsageError, match=cause):
        script_target(write_script(text, "a.ipynb"))


@pytest.mark.slow
def test_a_notebook_can_spawn_dataloader_workers(trace_of):
    source = (
        "import torch\n"
        "print(*torch.utils.data.DataLoader([7], num_workers=1, multiprocessing_context='spawn'))"
    )
    cell = {"cell_type": "code", "source": source, "execution_count": None}
    notebook = json.dumps({"nbformat": 4, "metadata": {}, "cells": [cell]})
    assert trace_of(notebook, "train.ipynb").output == "tensor([7])\n"
