from findings import find

from buglab.analysis.run import Run

SCRIPT = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.extra = torch.rand(8, 1, requires_grad=True)
        self.body = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self):
        return {output}


net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(8):
    optimizer.zero_grad()
    (net() - 1).square().mean().backward()
    optimizer.step()
"""


def test_a_weight_that_is_no_parameter_is_found(trace_of):
    source = SCRIPT.format(output="self.extra * self.body(torch.rand(8, 1))")
    [finding] = find(Run(trace_of(source)))
    assert finding.rule == "parameter-not-optimized"
    assert "Net.extra" in finding.seen and "nn.Parameter" in finding.fix


def test_points_that_a_physics_loss_differentiates_by_are_no_weights(trace_of):
    slope = "torch.autograd.grad(self.body(self.extra).sum(), self.extra, create_graph=True)[0]"
    trace = trace_of(SCRIPT.format(output=f"{slope} + self.body(self.extra)"))
    assert trace.steps == 8 and find(Run(trace)) == []
