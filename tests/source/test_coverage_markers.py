import ast
import json

import pytest

from buglab.source.coverage_markers import marked

SOURCE = '''\
"""A docstring."""
from __future__ import annotations
import contextlib
seen = ["é"]; seen.append(0)
for item in 1, 2:
    if (twice := 2 * item) > 9:
        seen.append("never")
    elif item: seen.append(twice)
with (contextlib.nullcontext(3) as three,
      contextlib.nullcontext()):
    seen.append(three)
@staticmethod
def function():
    """Stays the docstring."""
    return 4
try:
    seen += [function(), function.__doc__, __doc__]
finally:
    while False:
        pass
'''
STATEMENTS = {node.lineno for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.stmt)}
NEVER_RUN = {7, 20}


def run(source):
    marks = []
    names = {"mark": lambda: marks.append(1)}
    exec(source, names)
    return names["seen"], bool(marks)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_marker_fires_only_if_its_statement_runs_and_changes_nothing(ending):
    data = f"{SOURCE}# coding is ignored this far down".replace("\n", ending).encode()
    for line in sorted(STATEMENTS - {1}):
        result = marked("loop.py", data, [line], "mark()").data
        assert run(result) == (run(data)[0], line not in NEVER_RUN), line
        assert result.count(ending.encode()) == data.count(ending.encode())


def test_a_notebook_is_marked_in_its_cell():
    cells = [{"cell_type": "code", "source": source} for source in ("%ls\nseen = 1", "seen = 2")]
    result = marked("loop.ipynb", json.dumps({"cells": cells}).encode(), [5], "mark()")
    sources = [cell["source"] for cell in json.loads(result.data)["cells"]]
    assert sources == ["%ls\nseen = 1", "mark(); seen = 2"]
    assert run(result.text) == (2, True)
