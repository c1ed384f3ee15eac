"""Facts about torch that the probe and the lab are built on. A new release may change any."""

import pytest
from probe.scripts import script

from buglab.trace.events import Forward, Update

FACTS = {
    "a hook on a node dies with the graph": """
        class Hook:
            def __call__(self, gradients): ...
        model, total, hooks = mlp(), 0, weakref.WeakSet()
        for keep, expected in ((torch.Tensor.item, 1), (lambda loss: loss, 12)):
            for x, y in BATCHES:
                output = model(x)
                hooks.add(hook := Hook())
                output.grad_fn.register_prehook(hook)
                (loss := F.cross_entropy(output, y)).backward()
                total += keep(loss)
            assert len(hooks) == expected
    """,
    "editing a gradient through .data leaves no version mark": """
        gradient = torch.ones(3)
        gradient.data.mul_(2)
        assert gradient._version == 0 and gradient.mul_(2)._version == 1
    """,
    "hooks on saved tensors switch off the in-place check": """
        weight = torch.ones(3, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            loss = (weight * weight).sum()
        weight.detach().add_(1)
        loss.backward()
    """,
    "the head of the generator's state changes with every draw": """
        heads = set()
        for size in [1] * 700 + [624] * 20:
            torch.rand(size)
            heads.add(bytes(torch.get_rng_state()[:64].tolist()))
        assert len(heads) == 720
    """,
    "any DataLoader draws from the global generator": """
        before = torch.get_rng_state()
        list(torch.utils.data.DataLoader(range(4)))
        assert not torch.equal(before, torch.get_rng_state())
    """,
    "a scheduler steps once as it is built": """
        optimizer = torch.optim.SGD(mlp().parameters(), lr=1.0)
        assert torch.optim.lr_scheduler.StepLR(optimizer, 1)._step_count == 1
    """,
    "torch.save raises no audit event": """
        import sys
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(args[0]))
        torch.save(X, "x.pt")
        assert "x.pt" not in opened and torch.equal(torch.load("x.pt"), X) and "x.pt" in opened
    """,
    "item, unlike float, leaves the once-only warning unused": """
        loss = mlp()(X).sum()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counts = [(read(loss), len(caught))[1] for read in (torch.Tensor.item, float, float)]
        assert counts == [0, 1, 1]
    """,
    "a scaler that is given no device disables itself without a GPU": """
        assert not torch.amp.GradScaler().is_enabled() and torch.amp.GradScaler("cpu").is_enabled()
        assert issubclass(torch.cuda.amp.GradScaler, torch.amp.GradScaler)
        assert torch.get_autocast_dtype("cpu") == torch.bfloat16
        assert torch.get_autocast_dtype("cuda") == torch.float16
    """,
    "a conversion keeps the Parameter objects": """
        weight = (model := mlp())[0].weight
        assert model.double()[0].weight is weight
    """,
    "deterministic mode fills empty tensors unless told not to": """
        torch.use_deterministic_algorithms(True, warn_only=True)
        assert torch.utils.deterministic.fill_uninitialized_memory
        assert torch.empty(9).isnan().all()
    """,
}


@pytest.mark.parametrize("fact", FACTS)
def test_with_no_probe(fact, run_plainly, write_script):
    assert run_plainly(write_script(script(FACTS[fact], "print('holds')"))).endswith("holds\n")


def test_summed_losses_keep_their_graphs_and_the_heap_shows_it(trace_of):
    source = """
    model, total = mlp(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in BATCHES * 5:
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        total += {}
    """
    runs = [
        trace_of(script(source.format(t)), measure_memory=True) for t in ("loss", "loss.item()")
    ]
    kept, freed = (list(trace.of(Update)) for trace in runs)
    assert (kept[-1].live_graphs, freed[-1].live_graphs) == (60, 1)
    if runs[0].environment["memory_source"] == "C heap":
        assert kept[-1].memory - kept[9].memory > freed[-1].memory - freed[9].memory + 50 * 1000


def test_a_checkpointed_module_counts_as_one_forward(trace_of):
    source = """
    from torch.utils.checkpoint import checkpoint
    model, calls = mlp(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    fit(model, run=lambda x: checkpoint(model, x, use_reentrant=False))
    print(len(calls))
    """
    trace = trace_of(script(source))
    assert trace.output.split()[-1] == "24"
    assert [forward.consumed for forward in trace.of(Forward)] == [True] * 12
