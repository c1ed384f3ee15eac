"""Tools that inspect, trace, compile or serialise what the probe has patched."""

import pytest
from probe.scripts import FIT_STEPS, rules_broken, script

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3)

    def forward(self, x):
        hidden = F.dropout(self.first(x).sigmoid(), 0.1, self.training)
        return self.last(self.drop(hidden + hidden.detach().softmax(1) - 1))

model = Net()
"""
TOOLS = {
    "torch.jit.script": """
@torch.jit.script
def penalty(x, y):
    with torch.no_grad():
        scale = F.mse_loss(x, x + 1).item()
    return F.cross_entropy(x, y) * scale
print(penalty(X, Y))
print(torch.jit.script(nn.CrossEntropyLoss())(X, Y))
fit(torch.jit.script(model))
""",
    "torch.jit.trace": """
traced = torch.jit.trace(model, X, check_trace=False)
print([node.kind() for node in traced.inlined_graph.nodes()])
fit(traced)
""",
    "torch.fx": """
class WithLoss(Net):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y)
print(torch.fx.symbolic_trace(WithLoss()).code)
traced = torch.fx.symbolic_trace(model)
print(traced.code)
fit(traced)
""",
    "torch.func": """
def loss_of(weights, x, y):
    return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])
per_row = torch.func.vmap(torch.func.grad(loss_of), (None, 0, 0), randomness="different")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in BATCHES:
    gradients = per_row({name: p.detach() for name, p in model.named_parameters()}, x, y)
    for name, parameter in model.named_parameters():
        parameter.grad = gradients[name].mean(0)
    optimizer.step()
show(*model.parameters())
""",
    "torch.compile": """
compiled = torch.compile(model)
fit(compiled)
print(list(compiled.state_dict()))
""",
    "torch.export": """
fit(model)
model.eval()
for strict in (False, True):
    program = torch.export.export(model, (X,), strict=strict)
    print([str(node.target) for node in program.graph.nodes])
""",
    "a count of operations": """
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    F.cross_entropy(model(X), Y).backward()
print(counter.get_total_flops())
fit(model)
""",
    "a default device": """
with torch.device("meta"):
    print(Net()(torch.ones(2, 4)))
torch.set_default_device("cpu")
fit(model)
""",
    "pickle and deepcopy": """
import random, numpy
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
functions = [F.cross_entropy, F.dropout, nn.utils.clip_grad_norm_, torch.save]
functions += [torch.Tensor.softmax, torch.Tensor.detach, torch.Tensor.item, torch.autograd.grad]
functions += [torch.optim.Adam.step, nn.Module.train, torch.utils.swap_tensors]
early = pickle.dumps(functions)
fit(model, optimizer)
scheduler.step()
for thing in (model, optimizer, scheduler.state_dict(), torch.amp.GradScaler("cpu")):
    print(sorted(getattr(thing, "__dict__", thing)), type(copy.deepcopy(thing)))
    torch.save(thing, file := io.BytesIO())
    print(hashlib.sha256(file.getvalue()).hexdigest(), type(pickle.loads(pickle.dumps(thing))))
print([f.__name__ for f in pickle.loads(early) + copy.deepcopy(functions)])
print(b"buglab" in early + pickle.dumps([random.seed, numpy.random.seed]))
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOOLS)
def test_a_script_is_unchanged_and_read_as_correct_with(name, unchanged_trace_of):
    unseen = ["the modes of layers inside TorchScript are not seen"] * name.startswith("torch.jit")
    trace = unchanged_trace_of(script(NET + TOOLS[name]), notes=unseen)
    assert trace.steps == FIT_STEPS
    assert rules_broken(trace) == []
