import json


def test_a_module_that_a_cell_writes_can_be_imported_and_stays_private(trace_of, tmp_path):
    cells = [
        "try:\n    import helpers\nexcept ImportError:\n    pass",
        "\n%%writefile helpers.py\nNAME = '''é\\n'''\n\ndef half(x):\n    return x / 2",
        "%%writefile -a 'helpers.py'\nSIZE = 3\n",
        "import helpers\nprint(ascii(helpers.NAME), helpers.half(helpers.SIZE))",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
    trace = trace_of(json.dumps(notebook), name="train.ipynb")
    assert (trace.output, trace.notes) == ("'\\xe9\\n' 1.5\n", [])
    assert not (tmp_path / "helpers.py").exists()
