import math
import random

import pytest

from buglab.probe.observers.schedules import end_of_decay
from buglab.trace.events import ScheduleBuilt

DECAYS = {
    "linear": lambda progress: max(0.0, 1 - progress),
    "unclamped": lambda progress: 1 - progress,
    "cosine": lambda progress: 0.5 * (1 + math.cos(math.pi * progress)),
    "to a floor": lambda progress: 0.1 + 0.9 * (1 - min(progress, 1)) ** 2,
}
ENDLESS = {
    "constant": lambda step: 1.0,
    "warm-up": lambda step: min(1.0, step / 10),
    "staircase": lambda step: 0.1 ** (step // 30),
    "exponential": lambda step: 0.9**step,
    "inverse root": lambda step: (step + 1) ** -0.5,
    "restarts": lambda step: 1 + math.cos(math.pi * (step % 40) / 40),
    "undefined": lambda step: 1 - step / 100 if step < 50 else math.nan,
}


@pytest.mark.parametrize("decay", DECAYS.values(), ids=DECAYS)
def test_a_decay_ends_at_its_length(decay):
    draw = random.Random(0)
    for _ in range(50):
        length = int(10 ** draw.uniform(0.8, 5))
        warm_up = draw.randrange(length // 3)

        def rate(step, length=length, warm_up=warm_up):
            return (
                step / warm_up if step < warm_up else decay((step - warm_up) / (length - warm_up))
            )

        assert end_of_decay(rate) == length


@pytest.mark.parametrize("rate", ENDLESS.values(), ids=ENDLESS)
def test_other_curves_have_no_length(rate):
    assert end_of_decay(rate) is None


def test_asking_alters_neither_the_run_nor_the_life_of_its_model(unchanged_trace_of):
    trace = unchanged_trace_of("""
        import weakref, torch
        from torch.optim.lr_scheduler import LambdaLR, LRScheduler

        class Linear(LRScheduler):
            def get_lr(self):
                return [rate * max(0, 1 - self.last_epoch / 70) for rate in self.base_lrs]

        def noisy(step):
            print(step, torch.rand(1))
            return 1 - step / 30

        def train(build):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            scheduler = build(optimizer, model)
            model(torch.ones(2)).backward()
            optimizer.step()
            scheduler.step()
            return weakref.ref(model)

        print(train(lambda optimizer, model: LambdaLR(optimizer, noisy))())
        print(train(lambda optimizer, model: Linear(optimizer))())
        print(train(lambda optimizer, model: LambdaLR(optimizer, lambda _: model.training))())
    """)
    assert [built.horizon for built in trace.of(ScheduleBuilt)] == [30, 70, None]
