"""What the probe keeps does not grow with the model."""

from probe.scripts import script

from buglab.trace import storage
from buglab.trace.events import Forward, Update

WIDE = """
model = nn.Sequential(nn.Linear(4, {width}), nn.Linear({width}, {width}), nn.Linear({width}, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for x, y in BATCHES[:3]:
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


def test_a_large_model_gives_no_larger_trace_and_is_never_copied(trace_of):
    small, large = (trace_of(script(WIDE.format(width=width))) for width in (40, 4000))
    assert len(storage.dumps(large)) < 1.1 * len(storage.dumps(small))
    weights = 4 * 4000**2
    assert 1.9 * weights < large.peak_rss - small.peak_rss < 2.5 * weights  # with their gradients


def test_a_deep_model_gives_no_larger_trace(trace_of):
    deep = "fit(nn.Sequential(*(nn.Linear(4, 4) for _ in range({}))))"
    small, large = (trace_of(script(deep.format(layers))) for layers in (2, 100))
    assert len(storage.dumps(large)) < 1.1 * len(storage.dumps(small))


def test_the_sketch_estimates_the_size_of_each_update(trace_of):
    trace = trace_of(script(WIDE.format(width=200)))
    sizes = [update.size / (1e-4 * update.grad_norm) for update in trace.of(Update)]
    assert len(sizes) == 3
    assert all(0.5 < size < 2 for size in sizes)


def test_weights_are_digested_at_first_then_at_doubling_intervals_and_at_the_end(trace_of):
    trace = trace_of(script("model = mlp()\nfor _ in range(3): fit(model)"))
    digested = [update.step for update in trace.of(Update) if update.digest is not None]
    assert digested == [*range(1, 9), 16, 32, 36]


def test_an_evaluations_peak_includes_activations_that_are_gone_when_it_returns(trace_of):
    source = """
    model = nn.Sequential(nn.Linear(4, 100_000), nn.Linear(100_000, 3))
    with torch.no_grad():
        for _ in range(6):
            model(X)
    """
    last = list(trace_of(script(source), measure_memory=True).of(Forward))[-1]
    assert last.memory - last.memory_before > 0.9 * 4 * 96 * 100_000
