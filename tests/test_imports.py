import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "buglab"
LAYERS = [
    *("errors", "output_files", "trace", "analysis", "comparison", "rules", "source", "probe"),
    *("execution", "experiment", "fixing", "mutation", "lab", "suite", "orderings", "report"),
    *("commands", "cli"),
]


def imports_of(layer):
    for file in [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]:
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


def test_every_package_has_its_layer():
    packages = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert packages - set(LAYERS) == {"loops"}
