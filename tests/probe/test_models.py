"""Correct scripts with unusual models: each is left unchanged, and read as correct."""

import pytest
from probe.scripts import FIT_STEPS, rules_broken, script

from buglab.trace.events import Backward, Update

MODELS = {
    "lazy modules": """
        model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
        model.train()
        fit(model)
    """,
    "parametrizations": """
        from torch.nn.utils import parametrizations as p
        fit(nn.Sequential(
            p.weight_norm(nn.Linear(4, 8)), p.spectral_norm(nn.Linear(8, 8)),
            p.orthogonal(nn.Linear(8, 3)),
        ))
    """,
    "the old weight_norm and pruning": """
        from torch.nn.utils import prune
        model = mlp()
        nn.utils.weight_norm(model[0])
        prune.l1_unstructured(model[2], "weight", 0.3)
        fit(model)
    """,
    "sparse gradients": """
        model = nn.Embedding(50, 3, sparse=True)
        optimizer = torch.optim.SparseAdam(model.parameters())
        fit(model, optimizer, lambda x: model((10 * x[:, 0].abs()).long()))
    """,
    "a sparse parameter and sparse inputs": """
        model = nn.Linear(4, 3)
        model.mix = nn.Parameter(torch.eye(8).to_sparse())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in BATCHES:
            optimizer.zero_grad()
            F.cross_entropy(torch.sparse.mm(model.mix, model(x.to_sparse())), y).backward()
            optimizer.step()
        show(model.weight, model.mix.to_dense())
    """,
    "complex parameters": """
        model = nn.Linear(4, 3, dtype=torch.cfloat)
        fit(model, run=lambda x: model(torch.complex(x, x).conj()).abs())
    """,
    "half parameters": """
        model = mlp().half()
        fit(model, torch.optim.SGD(model.parameters(), lr=0.1), lambda x: model(x.half()))
    """,
    "bfloat16 and float64 parameters together": """
        model = nn.ModuleList([nn.Linear(4, 8).bfloat16(), nn.Linear(8, 3).double()])
        fit(model, run=lambda x: model[1](model[0](x.bfloat16()).double()))
    """,
    "channels_last": """
        model = nn.Sequential(nn.Conv2d(4, 3, 2), nn.Flatten())
        model.to(memory_format=torch.channels_last)
        fit(model, run=lambda x: model(x[:, :, None, None].expand(-1, -1, 2, 2)))
        print(model[0].weight.stride(), model[0].weight.grad.stride())
    """,
    "tied weights": """
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        fit(model)
    """,
    "an empty and a scalar parameter": """
        model = mlp()
        model.empty, model.gain = nn.Parameter(torch.ones(0)), nn.Parameter(torch.ones(()))
        fit(model, run=lambda x: model(x) * model.gain + model.empty.sum())
    """,
    "swap_tensors": """
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.double()
        model.load_state_dict(mlp().double().state_dict())
        torch.utils.swap_tensors(model[0].weight.detach(), torch.ones(2))
        fit(model, optimizer, lambda x: model(x.double()))
    """,
    "weights that move to other memory": """
        model = nn.Sequential(nn.Linear(4, 40_000), nn.Linear(40_000, 3))
        def run(x):
            model[0].weight.share_memory_()
            model[1].weight.data = model[1].weight.data.clone()
            return model(x)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for step, (x, y) in enumerate(BATCHES):
            optimizer.zero_grad()
            F.cross_entropy((run if step > 5 else model)(x), y).backward()
            optimizer.step()
        show(model[1].bias)
    """,
    "activation checkpointing": """
        from torch.utils.checkpoint import checkpoint
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), mlp()[1], nn.Linear(8, 3))
        fit(model, run=lambda x: checkpoint(model, x, use_reentrant=False))
    """,
    "reentrant activation checkpointing": """
        from torch.utils.checkpoint import checkpoint
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
        rest = model[1:]
        fit(model, run=lambda x: checkpoint(rest, model[0](x), use_reentrant=True))
    """,
    "a tensor subclass": """
        class Logged(torch.Tensor):
            calls = []
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                cls.calls.append(function.__name__)
                return super().__torch_function__(function, types, args, kwargs)
        model = mlp()
        fit(model, run=lambda x: model(x.as_subclass(Logged)))
        print(len(Logged.calls), sorted(set(Logged.calls)))
    """,
    "attention and recurrence": """
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = nn.ModuleList([nn.TransformerEncoder(layer, 1), nn.GRU(4, 3, 2, dropout=0.1)])
        fit(model, run=lambda x: model[1](model[0](x[None])[0])[0])
        model.eval()
        with torch.inference_mode():
            mask = torch.arange(48).expand(2, 48) > 40
            show(model[0](X.view(2, 48, 4), src_key_padding_mask=mask))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_training_is_unchanged_and_read_as_correct_with(name, unchanged_trace_of):
    trace = unchanged_trace_of(script(MODELS[name]))
    assert trace.steps == FIT_STEPS == len(list(trace.of(Backward)))
    assert all(update.grad_norm > 0 and update.size > 0 for update in trace.of(Update))
    assert rules_broken(trace) == []
