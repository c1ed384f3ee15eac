"""However weights are updated, each update is seen once."""

import pytest
from probe.scripts import FIT_STEPS, rules_broken, script

from buglab.trace.events import ScheduleStep, Update

WAYS = {
    "a fused optimizer": "fit(model, torch.optim.AdamW(model.parameters(), fused=True))",
    "a foreach optimizer that rewrites its gradients": """
        fit(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True))
    """,
    "a tensor as the rate": """
        fit(model, torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01)))
    """,
    "LBFGS": """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(X), Y)
            loss.backward()
            return loss
        for _ in BATCHES:
            print(optimizer.step(closure).item())
    """,
    "an optimizer of the script's own": """
        class Sign(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {"lr": 0.01})
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p.data.sub_(p.grad.data.sign_(), alpha=0.01)
        fit(model, Sign(model.parameters()))
    """,
    "a subclass that calls its parent's step": """
        torch.optim.Adam(mlp().parameters())
        class Counting(torch.optim.Adam):
            def step(self):
                return super().step()
        fit(model, Counting(model.parameters()))
    """,
    "arithmetic on .data": """
        for x, y in BATCHES:
            F.cross_entropy(model(x), y).backward()
            for p in model.parameters():
                p.data.add_(p.grad.data, alpha=-0.1)
                p.grad.data.zero_()
        show(*model.parameters())
    """,
    "bare tensors and autograd.grad": """
        weight = torch.zeros(4, 3, requires_grad=True)
        for x, y in BATCHES:
            (gradient,) = torch.autograd.grad(F.cross_entropy(x @ weight, y), weight)
            with torch.no_grad():
                weight -= 0.1 * gradient
        show(weight)
    """,
    "inference mode around the step": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in BATCHES:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            with torch.inference_mode():
                for p in model.parameters():
                    p.grad = p.grad / 2
                nn.utils.clip_grad_norm_(model.parameters(), 100.0)
                optimizer.step()
        with torch.inference_mode():
            show(model(X.clone()), mlp()(X))
    """,
    "other threads at work": """
        from concurrent.futures import ThreadPoolExecutor
        other = mlp().requires_grad_(False)
        with ThreadPoolExecutor(2) as pool:
            results = [pool.submit(lambda: F.mse_loss(other(X), X[:, :3]).item()) for _ in X]
            fit(model)
        print({result.result() for result in results})
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WAYS)
def test_training_is_unchanged_and_read_as_correct_with(name, unchanged_trace_of):
    trace = unchanged_trace_of(script("model = mlp()", WAYS[name]))
    assert [update.step for update in trace.of(Update)] == list(range(1, FIT_STEPS + 1))
    assert all(update.size > 0 for update in trace.of(Update))
    assert rules_broken(trace) == []


def test_every_kind_of_scheduler_counts_one_step_for_each_call(unchanged_trace_of):
    trace = unchanged_trace_of(
        script("""
        from torch.optim import lr_scheduler as s
        class Halving(s.LRScheduler):
            def get_lr(self):
                return [0.5**self.last_epoch]
            def step(self):
                super().step()
        for make in (
            Halving,
            lambda o: s.SequentialLR(o, [s.LinearLR(o), s.ExponentialLR(o, 0.5)], [1]),
            lambda o: s.ChainedScheduler([s.LinearLR(o), s.ExponentialLR(o, 0.5)]),
            lambda o: s.CosineAnnealingWarmRestarts(o, 4),
            lambda o: s.ReduceLROnPlateau(o, patience=0),
        ):
            optimizer = torch.optim.SGD(mlp().parameters(), lr=1.0)
            scheduler = make(optimizer)
            for _ in range(2):
                optimizer.step()
                scheduler.step(*[1.0][: isinstance(scheduler, s.ReduceLROnPlateau)])
                print(optimizer.param_groups[0]["lr"])
        """)
    )
    rates = [step.after[0] for step in trace.of(ScheduleStep)]
    assert rates == [float(line) for line in trace.output.split()]


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_is_one_skipped_update_and_norms_are_unscaled(fused, unchanged_trace_of):
    trace = unchanged_trace_of(
        script(f"""
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), fused={fused})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for x, y in BATCHES:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            print("seen", scaler.get_scale(), norm.item() / scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        """)
    )
    seen = [line.split()[1:] for line in trace.output.splitlines() if line.startswith("seen")]
    updates = list(trace.of(Update))
    assert updates[0].skipped and not updates[-1].skipped
    for update, (scale, norm) in zip(updates, seen, strict=True):
        assert update.scale == float(scale)
        assert update.skipped == (not float(norm) < float("inf"))
        assert update.skipped or update.grad_norm == pytest.approx(float(norm), rel=1e-4)
    assert fused or "`lr_scheduler.step()` before `optimizer.step()`" in trace.output
    assert rules_broken(trace) == []


def test_training_in_another_thread_is_said_to_be_unseen(trace_of):
    trace = trace_of(
        script("""
        import threading
        threading.Thread(target=fit, args=[mlp()]).start()
        """)
    )
    assert trace.steps == 0
    assert trace.notes == ["an optimizer stepped outside the main thread, where nothing is seen"]
