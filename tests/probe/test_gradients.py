"""Edits through `.grad.data` leave no version mark, and most looks for them are only glances."""

import pytest
from probe.scripts import rules_broken, script

from buglab.trace.events import Clear, Update

LOOP = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 41):
    optimizer.zero_grad()
    F.cross_entropy(model(X), Y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1 if step % 2 else 100.0)
    if {when}:
        for p in {which}:
            {edit}
    print(torch.stack([p.grad.norm() for p in model.parameters()]).norm().item())
    optimizer.step()
"""
ALL, LARGEST = "model.parameters()", "[model[0].weight]"


def edited_steps(trace):
    return [update.step for update in trace.of(Update) if update.edited]


@pytest.mark.parametrize(
    ("when", "which", "edit", "expected"),
    [
        ("False", ALL, "pass", []),
        ("step == 21", ALL, "p.grad.data.mul_(0.5)", [21]),
        ("step == 21", LARGEST, "p.grad.mul_(0.5)", [21]),
        ("step == 21", LARGEST, "p.grad = p.grad / 2", [21]),
        ("step in (3, 21)", LARGEST, "p.grad.data.mul_(0.5)", [3, 21]),
    ],
)
def test_the_norm_that_the_optimizer_got_is_recorded(when, which, edit, expected, trace_of):
    trace = trace_of(script(LOOP.format(when=when, which=which, edit=edit)))
    assert edited_steps(trace) == expected
    norms = [update.grad_norm for update in trace.of(Update)]
    assert norms == pytest.approx([float(line) for line in trace.output.split()], rel=1e-5)


def test_a_late_edit_that_a_glance_misses_is_seen_when_the_steps_have_doubled(trace_of):
    source = LOOP.format(when="step > 20", which=LARGEST, edit="p.grad.data.mul_(0.5)")
    assert edited_steps(trace_of(script(source))) == list(range(32, 41))


def test_a_rare_wipe_by_hand_is_not_taken_for_piling_up(trace_of):
    trace = trace_of(
        script("""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for count in range(1, 81):
            (F.cross_entropy(model(X), Y) / 20).backward()
            if count % 20 == 0:
                optimizer.step()
                for p in model.parameters():
                    p.grad.data.zero_()
        """)
    )
    assert [clear.step for clear in trace.of(Clear) if clear.by_hand] == [1, 2, 3]
    assert rules_broken(trace) == []
