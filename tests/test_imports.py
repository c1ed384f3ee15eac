import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "buglab"
LAYERS = [
    *("errors", "trace", "analysis", "probe", "execution", "mutation"),
    *("report", "gate", "lab", "orderings", "cli"),
]


def imports_of(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)


def test_imports_run_one_way():
    upward = [
        f"{file.relative_to(PACKAGE)} imports {name}"
        for index, layer in enumerate(LAYERS)
        for file, name in imports_of(layer)
        if name.startswith(tuple(f"buglab.{later}." for later in LAYERS[index + 1 :]))
    ]
    assert upward == []


def test_the_reference_loops_import_nothing_from_buglab():
    names = [name for _, name in imports_of("loops")]
    assert "torch" in names
    assert not [name for name in names if name.startswith("buglab")]
