"""The experiments decide most of these rules: `test_tape_rules` runs them on real scripts."""

import numpy as np
from trace_builder import Loop

from buglab.trace.events import TargetSample
from buglab.trace.experiments import Evidence


def _with_evidence(rule, faulty, names=None, **numbers):
    loop = Loop()
    loop.train_steps(4)
    stack = loop.here()  # blamed
    if faulty:
        loop.trace.evidence.append(Evidence(rule, stack, numbers, names or {}))
    return loop.run()


def targets_out_of_reach(faulty):
    numbers = {"low": 0, "high": 1, "least": -4, "most": 5, "floor": 4}
    return _with_evidence("targets-out-of-reach", faulty, {"operator": "sigmoid"}, **numbers)


def results_all_alike(faulty):
    return _with_evidence("results-all-alike", faulty, {"cause": "axis", "operator": "argmax"})


def threshold_on_logits(faulty):
    return _with_evidence("threshold-on-logits", faulty)


def units_saturated(faulty):
    return _with_evidence("units-saturated", faulty, {"operator": "tanh"}, size=900, share=0.9)


def initial_loss_too_high(faulty):
    numbers = {"first": 25, "blind": 1.4, "gain": 50, "shrunk": 1.4}
    return _with_evidence("initial-loss-too-high", faulty, {"weights": "head.weight"}, **numbers)


def units_all_alike(faulty):
    """Zeros that a gradient reaches later were only waiting."""
    names = {"weights": "head.weight"}
    return _with_evidence("units-all-alike", True, names, units=8, moved=0.1 * faulty)


def gradient_always_zero(faulty):
    """A straight-through estimator also rounds, and gives a gradient."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward()
        loop.step(with_gradient=0b10 if faulty else 0b11)
        loop.zero_grad()
    stack, names = loop.here(), {"operator": "round", "weights": "body.weight"}  # blamed
    loop.trace.evidence.append(Evidence("gradient-always-zero", stack, names=names))
    return loop.run()


def loss_term_constant(faulty):
    return _with_evidence("loss-term-constant", faulty, value=0.69)


def rate_too_small(faulty):
    loop = Loop(optimized=0)
    loop.optimizer()  # blamed
    loop.train_steps(4)
    numbers = {"moved": 1e-4, "last": 2, "guess": 1.6, "factor": 1e4, "faster": 0.4, "updates": 64}
    loop.trace.evidence += [Evidence("rate-too-small", (), numbers)] * faulty
    return loop.run()


def batches_sorted_by_class(faulty):
    """A sampler may give one class at a time, in another order in each epoch."""
    loop = Loop()
    for label in [0, 1, 2] * 3 if faulty else [0, 1, 2, 2, 0, 1, 1, 0, 2]:
        loop.forward(rows=8)
        stack = loop.loss(targets=label + 1).stack  # blamed
        labels = np.full(8, label, np.float32).tobytes()
        loop.emit(TargetSample, shape=(8,), values=labels, classes=3).stack = stack
        loop.backward()
        loop.step()
        loop.zero_grad()
    return loop.run()


def result_unused(faulty):
    return _with_evidence("result-unused", faulty, {"kind": "term", "variable": "penalty"})


def separate_draws(faulty):
    return _with_evidence("separate-draws", faulty, {"operator": "randperm"})


def running_value_stalls(faulty):
    """A total that the second run did not see stall has no numbers."""
    numbers = {"kept": 512, "exact": 419, "lost": 1} if faulty else {}
    return _with_evidence("running-value-stalls", True, {"dtype": "bfloat16"}, **numbers)


def layer_never_called(faulty):
    """The main run may reach a layer that the short one did not."""
    loop = Loop()
    for step in range(8):
        reached = 0b01 if faulty or step < 6 else 0b11
        loop.forward(reached)
        loop.backward(reached)
        loop.step()
        loop.zero_grad()
    stack, names = loop.here(), {"layer": "head", "model": "Net"}  # blamed
    loop.trace.evidence.append(Evidence("layer-never-called", stack, {"idle": 1}, names))
    return loop.run()
