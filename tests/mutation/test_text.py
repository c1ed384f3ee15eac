"""A patch changes its statements, and no other byte."""

import codecs
import json

import pytest

LOOP = """\
for x, y in loader:

    # café
    optimizer.zero_grad(
        set_to_none=True,
    )  # first
    criterion(model(x), y).backward()
\f
    optimizer.step()"""
MOVED = """\
for x, y in loader:

    # café
    criterion(model(x), y).backward()
\f
    optimizer.step()
    optimizer.zero_grad(
        set_to_none=True,
    )  # first"""
STYLES = {
    "no last newline": lambda text: text.encode(),
    "crlf": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "bom and tabs": lambda text: codecs.BOM_UTF8 + f"{text}\n".replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}\n".encode("latin-1"),
    "mixed ends": lambda text: f"{text}\n".replace("café\n", "café\r\n").encode(),
}


@pytest.mark.parametrize("style", STYLES)
def test_comments_encoding_and_line_ends_survive(subject_at, preamble, git_apply, tmp_path, style):
    path = tmp_path / 'mön "train".py'
    path.write_bytes(original := STYLES[style](preamble + LOOP))
    mutant, _ = subject_at(path).checked("zero-grad-after-step")
    assert mutant.files == {path.name: STYLES[style](preamble + MOVED)}
    assert git_apply(tmp_path, mutant) == mutant.files
    assert "# café\n" in mutant.diff and "\r" not in mutant.diff
    assert path.read_bytes() == original


def test_a_removed_with_keeps_its_comments_and_its_strings(subject):
    script = subject('''
        for x, y in loader:
            if x is not None:
                optimizer.zero_grad()
            else:
                model.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():  # why
            # above
            print("""a
            b""", model(x).shape)
            # below
    ''')
    assert script.text("no-grad-missing").endswith(
        '# why\n# above\nprint("""a\n    b""", model(x).shape)\n# below\n'
    )
    assert "is not None:\n        pass\n    else:\n        model" in script.text(
        "zero-grad-missing"
    )


def notebook(cells, **style):
    def cell(source):
        lines = source if style.get("indent") is None else source.splitlines(keepends=True)
        return {"cell_type": "code", "outputs": [{"source": ["é"]}], "source": lines}

    note = {"cell_type": "markdown", "source": ["optimizer.zero_grad()"]}
    return json.dumps({"cells": [note, *map(cell, cells)], "nbformat": 4}, **style).encode()


@pytest.mark.parametrize("style", [{"indent": 1, "ensure_ascii": False}, {}])
def test_a_notebook_keeps_its_json_and_its_magics(subject_at, preamble, git_apply, tmp_path, style):
    training = (
        "for x, y in loader:\n    criterion(model(x), y).backward()  # é\n    optimizer.step()"
    )
    guarded = "with torch.no_grad():\n    %time model(x)\n    !ls"
    cells = [f"%matplotlib inline\n{preamble}", "%%bash\nls", training, "model.eval()", guarded]
    path = tmp_path / "train.ipynb"
    path.write_bytes(notebook(cells, **style))
    script = subject_at(path)

    unguarded, _ = script.checked("no-grad-missing")
    assert unguarded.files[path.name] == notebook([*cells[:4], "%time model(x)\n!ls"], **style)
    assert unguarded.site.place == "train.ipynb:cell 6:1"
    assert git_apply(tmp_path, unguarded) == unguarded.files

    emptied, _ = script.checked("eval-mode-missing")
    assert emptied.files[path.name] == notebook([*cells[:3], "", guarded], **style)
