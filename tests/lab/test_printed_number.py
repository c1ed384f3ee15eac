import pytest

from buglab.analysis.run import Run
from buglab.comparison import compare
from buglab.experiment.noise import Noise
from buglab.lab.curves import printed_number
from buglab.lab.results import Change

SCRIPT = """
import os, torch
torch.manual_seed(0)
model, x = torch.nn.Linear(3, 1), torch.randn(8, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 5):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    for _ in range(TIMES):
        print(f"step {step} pid {os.getpid()} seen: {step * 1000:,}")
"""


@pytest.mark.parametrize(("times", "per"), [(1, "update"), (2, "line")])
def test_the_number_that_differs_is_followed_and_not_one_that_always_varies(trace_of, times, per):
    script = SCRIPT.replace("TIMES", str(times))
    scripts = script, f"{script}\n", script.replace("1000", "1500")
    old, again, new = (Run(trace_of(each)) for each in scripts)
    noisy = Noise.between(old, again).printed
    changes = list(map(Change.of, compare(old, new, noisy=noisy).differences))
    printed = printed_number(old, new, changes, noisy)
    assert (printed.label, printed.per) == ("seen", per)
    assert printed.reference.x == list(range(1, 4 * times + 1))
    assert printed.reference.y[::times] == [1000, 2000, 3000, 4000]
    assert printed.mutant.y[::times] == [1500, 3000, 4500, 6000]
    assert printed_number(old, again, [], noisy) is None
