"""Seeded properties, over loops whose shape and spelling are drawn at random."""

import ast
import random
from collections import Counter

import pytest

from buglab.mutation.generate import generate

pytestmark = pytest.mark.slow

STEP = [
    "{optimizer}.zero_grad()",
    "loss = criterion({model}(x), y)",
    "{scaler}.scale(loss).backward()",
    "{scaler}.unscale_({optimizer})",
    "nn.utils.clip_grad_norm_({model}.parameters(), 0.1)",
    "{scaler}.step({optimizer})",
    "{scaler}.update()",
]
OBJECTS = ("model", "optimizer", "scaler", "scheduler")
HEADERS = ("if flag:", "with contextlib.nullcontext():", "for _ in range(1):")
# The calls that an entry may take away, and those that it may add. A move changes none.
TAKEN = {
    "zero-grad-missing": ["zero_grad"],
    "train-mode-missing": ["train"],
    "eval-mode-missing": ["eval"],
    "no-grad-missing": ["no_grad"],
    "inference-mode": ["no_grad"],
    "loss-accumulated": ["item"],
    "unscale-missing": ["unscale_"],
    "scaler-update-missing": ["update"],
    "loss-not-scaled": ["scale"],
}
TAKEN["no-grad-missing-retained"] = TAKEN["no-grad-missing"]
ADDED = {"inference-mode": ["inference_mode"]}


def indented(lines, unit):
    return [unit + line if line else line for line in lines]


def dressed(statements, rng, unit):
    """With comments, blank lines, shared lines and blocks that always run."""
    lines = []
    for index, statement in enumerate(statements):
        draw = rng.random()
        if draw < 0.2 and lines and lines[-1].endswith(")") and not lines[-1].startswith(unit):
            lines[-1] += f"; {statement}"
        elif draw < 0.35:
            lines += [rng.choice(HEADERS), unit + statement]
        elif draw < 0.45:
            lines.append(f"if flag: {statement}  # inline")
        elif draw < 0.55:
            lines += ["", f"# note {index}", statement]
        else:
            lines.append(statement + rng.choice(["", "  # é"]))
    return lines


def random_script(rng):
    unit = rng.choice(["  ", "    ", "\t"])
    outer = {name: rng.choice([name, f"kit.{name}"]) for name in OBJECTS}
    step, per_update = list(STEP), rng.random() < 0.5
    if rng.random() < 0.3:
        step.append(step.pop(0))
    step += ["{scheduler}.step()"] * per_update
    lines = ["import contextlib, types", "flag = True"]
    lines.append(f"kit = types.SimpleNamespace({', '.join(f'{n}={n}' for n in OBJECTS)})")
    start = next(i for i, line in enumerate(step) if line.startswith("loss")) + 1
    first = rng.randrange(start, len(step))
    last = rng.randrange(first, len(step) + 1)
    if inner := [line.format(**{n: f"{n[:5]}_" for n in OBJECTS}) for line in step[first:last]]:
        lines.append(f"def helper(loss, {', '.join(f'{n[:5]}_' for n in OBJECTS)}):")
        lines += indented(dressed(inner, rng, unit), unit)
        step[first:last] = ["helper(loss, {model}, {optimizer}, {scaler}, {scheduler})"]
    body = dressed([line.format(**outer) for line in [*step, "total += loss.item()"]], rng, unit)
    validation = ["for x, y in val_loader:", unit + "total += criterion(model(x), y).item()"]
    epoch = [f"{outer['model']}.train()", "total = 0.0", "for x, y in loader:"]
    epoch += indented(body, unit) + [f"{outer['scheduler']}.step()"] * (not per_update)
    epoch += ["model.eval()", "with torch.no_grad():", *indented(validation, unit)]
    loop = ["for epoch in range(2):", *indented(epoch, unit)]
    if rng.random() < 0.5:
        loop = ["def main():", *indented(loop, unit), "main()"]
    return "\n".join([*lines, *loop, ""])


def calls(source):
    """A `with` or a helper that does nothing else may be deleted whole."""
    tree = ast.parse(source)
    if source.count(b"helper(") == 1:
        tree.body = [node for node in tree.body if getattr(node, "name", "") != "helper"]
    nodes = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    names = (node.attr for node in nodes if isinstance(node, ast.Attribute))
    return Counter(name for name in names if name != "nullcontext")


def check(script, git_apply, to_run):
    original = script.target.file.read_bytes()
    generated = generate(script.reference)
    assert not [m.not_applicable for m in generated if m.not_applicable.startswith("invalid")]
    mutants = [m for m in generated if m.entry.group != "further"]
    refused = {m.name for m in mutants if m.not_applicable}
    assert len(refused & {"scheduler-per-batch", "scheduler-per-epoch"}) == 1
    assert refused - {"scheduler-per-batch", "scheduler-per-epoch", "loss-logged"} <= {
        m.name for m in mutants if "already clears after the update" in m.not_applicable
    }
    made = [mutant for mutant in mutants if mutant.files]
    for mutant in made:
        before, after = mutant.setup.get("train.py", original), mutant.files["train.py"]
        assert git_apply(script.target.project.root, mutant) == mutant.files
        assert calls(before) - calls(after) == Counter(TAKEN.get(mutant.name, [])), mutant.diff
        assert calls(after) - calls(before) == Counter(ADDED.get(mutant.name, []))
        assert before.count(b"# note") == after.count(b"# note")
        changed = [line[1:] for line in mutant.diff.splitlines()[2:] if line[0] in "+-"]
        assert len(changed) <= 7, mutant.diff
    for mutant, job in [(mutant, script.submit(mutant)) for mutant in to_run(made)]:
        trace = job.result()
        assert trace.witnessed, mutant.diff
        assert trace.outcome.error in ("", "AssertionError", "RuntimeError"), mutant.diff
        if mutant.entry.group == "control":
            final = [event.digest for event in trace.events if hasattr(event, "digest")][-1]
            assert final == script.run.steps[-1].digest, mutant.diff


@pytest.mark.parametrize("seed", range(4))
def test_every_patch_parses_applies_and_changes_only_its_statements(subject, git_apply, seed):
    rng = random.Random(seed)
    check(subject(random_script(rng)), git_apply, lambda made: rng.sample(made, 4))
