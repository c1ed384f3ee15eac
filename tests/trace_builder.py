"""Build a trace by acting out a training loop, with no torch and no training.

    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward()
        loop.step()
        loop.zero_grad()
    assert find(loop.run()) == []

Each event is placed on the line of the test that caused it. The builder keeps track of gradients,
weights, the mode and the learning rate. Keywords override an event's fields, and `emit` adds an
event of any kind.
"""

import inspect
import itertools
import linecache
import math
from pathlib import Path

from buglab.analysis.run import Run
from buglab.trace import events
from buglab.trace.model import Cohort, Model, Outcome, Trace
from buglab.trace.sites import Site

# The model's two layers, as sets of parameters.
BODY, HEAD = 0b01, 0b10
MODEL = BODY | HEAD


def summary(value):
    """The fingerprint of a tensor that holds one number."""
    return hash(value) % 2**64, 1, float(value), float(value) ** 2


class Loop:
    """A model of two layers and, unless `optimized` is empty, optimizer 0 for those parameters."""

    def __init__(self, *, lr=0.1, dropout=False, optimized=MODEL):
        self.trace = Trace(
            cohorts=[Cohort(1, 8, "body.weight"), Cohort(1, 8, "head.weight")],
            models=[Model("Net", MODEL)],
        )
        self.lrs = []  # by optimizer
        self._optimizers = []
        self._dropout, self._training = dropout, True
        self._weights = {BODY: 1.0, HEAD: 1.0}
        self._gradients = {}
        self._steps, self._stepped = 0, set()
        self._graph = []  # the forward passes and losses that the next backward pass runs through
        self._stacks, self._positions = {}, {}
        self._batches, self._backwards = itertools.count(), itertools.count(1)
        if optimized:
            self.optimizer(optimized, lr=lr)

    def run(self, status="finished"):
        self.trace.outcome = Outcome(status)
        return Run(self.trace)

    def emit(self, kind, /, **fields):
        event = kind(self._steps, self.here(), **fields)
        self.trace.events.append(event)
        return event

    def here(self, also_skip=None):
        """The call stack within the test's file."""
        frame, sites = inspect.currentframe(), []
        while frame.f_code.co_filename in (__file__, also_skip):
            frame = frame.f_back
        file = frame.f_code.co_filename
        while frame and frame.f_code.co_filename == file:
            text = linecache.getline(file, frame.f_lineno).rstrip()
            sites.append(Site(Path(file).name, frame.f_lineno, 0, frame.f_code.co_name, text))
            frame = frame.f_back
        stack = tuple(reversed(sites))
        return self._stacks.setdefault(stack, stack)  # the analysis compares stacks by identity

    def optimizer(self, params=MODEL, *, lr=0.1, **fields):
        number = len(self._optimizers)
        self._optimizers.append(params)
        self.lrs.append(lr)
        self.emit(events.OptimizerBuilt, optimizer=number, name="SGD", params=params, **fields)
        return number

    def scheduler(self, optimizer=0, *, name="StepLR", **fields):
        number = len(self._positions)
        self._positions[number] = 0
        return self.emit(
            events.ScheduleBuilt, schedule=number, optimizer=optimizer, name=name, **fields
        )

    def train(self, mode=True):
        self._training = mode
        self.emit(events.ModeSet, training=mode)

    def eval(self):
        self.train(False)

    def forward(self, params=MODEL, *, batch=None, graph=True, **fields):
        """Call the model, on a new batch unless `batch` numbers one."""
        batch = next(self._batches) if batch is None else batch
        usual = {
            "training": self._training,
            "rows": 8,
            "inputs": summary(batch),
            "dropout_on": int(self._dropout and self._training),
            "dropout_off": int(self._dropout and not self._training),
        }
        forward = self.emit(events.Forward, params=params, graph=graph, **usual | fields)
        self.trace.ran_with_grad |= params if graph else 0
        self.trace.ran_in_train_mode |= params if forward.training else 0
        self._graph += [forward] if graph else []
        return forward

    def loss(self, value=1.0, *, function="cross_entropy", **fields):
        graph = bool(self._graph)
        loss = self.emit(events.Loss, function=function, value=value, rows=8, graph=graph, **fields)
        self._graph += [loss] if graph else []
        return loss

    def backward(self, reached=MODEL, *, loss=1.0, gradient=1.0, scale=None, **fields):
        """Add `gradient` to the gradient of each layer that is `reached`."""
        number = next(self._backwards)
        for event in self._graph:
            if isinstance(event, events.Forward):
                event.backward = number
            else:
                event.consumed = True
        self._graph.clear()
        usual = {"held": self._with_gradient(reached), "held_norm": self._norm(reached)}
        for layer in _layers(reached):
            self._gradients[layer] = self._gradients.get(layer, 0.0) + gradient * (scale or 1)
        usual |= {"number": number, "norm": self._norm(reached)}
        return self.emit(events.Backward, reached=reached, loss=loss, scale=scale, **usual | fields)

    def zero_grad(self, params=MODEL):
        self.emit(events.Clear, params=params, norm=self._norm(params))
        self._multiply(params, 0.0)

    def clip(self, limit=1.0, params=MODEL):
        before = self._norm(params)
        self._multiply(params, limit / before if before > limit else 1.0)
        self.emit(events.Clip, params=params, limit=limit, before=before, after=self._norm(params))

    def unscale(self, scale, params=MODEL):
        self._multiply(params, 1 / scale)
        self.emit(events.ScalerCall, method="unscale", enabled=True, params=params)

    def step(self, optimizer=0, **fields):
        """Step an optimizer. Different ones with no backward pass between them share a step."""
        backwards = sum(1 for _ in self.trace.of(events.Backward))
        turns = {each for each, seen in self._stepped if seen == backwards}
        if not turns or optimizer in turns:
            self._steps, self._stepped = self._steps + 1, set()
        self._stepped.add((optimizer, backwards))
        params, lr = self._optimizers[optimizer], self.lrs[optimizer]
        for layer in _layers(self._with_gradient(params) if lr else 0):
            self._weights[layer] -= lr * self._gradients[layer]
            self.trace.moved |= layer
        usual = {
            "with_gradient": self._with_gradient(params),
            "grad_norm": self._norm(params),
            "lrs": (lr,),
            "size": lr * self._norm(params),
            "digest": hash(tuple(repr(self._weights[layer]) for layer in _layers(params))) % 2**64,
        }
        return self.emit(events.Update, optimizer=optimizer, params=params, **usual | fields)

    def scheduler_step(self, scheduler, *, factor=0.9, **fields):
        """Multiply the learning rate of the scheduler's optimizer by `factor`."""
        number, optimizer = scheduler.schedule, scheduler.optimizer
        self._positions[number] += 1
        usual = {"position": self._positions[number], "before": (self.lrs[optimizer],)}
        self.lrs[optimizer] *= factor
        usual["after"] = (self.lrs[optimizer],)
        self.emit(events.ScheduleStep, schedule=number, optimizer=optimizer, **usual | fields)

    def print(self, text):
        self.emit(events.Printed, text=text)

    def train_steps(self, steps=1, *, optimizer=0, batch=None, loss=1.0, **fields):
        """Make correct updates, with the keywords going to `step`."""
        for _ in range(steps):
            self.forward(batch=batch)
            self.loss(loss)
            self.backward(loss=loss)
            self.step(optimizer, **fields)
            self.zero_grad()

    def evaluate(self, loss=1.0, *, graph=False, **fields):
        """Read the loss of one validation batch in the current mode. Keywords go to `forward`."""
        self.forward(batch=-1, graph=graph, **{"outputs": summary(loss)} | fields)
        self.loss(loss)
        self.emit(events.Read, method="item", graph=graph, of_loss=True)
        self._graph.clear()

    def _with_gradient(self, params):
        return sum(layer for layer in _layers(params) if self._gradients.get(layer))

    def _norm(self, params):
        return math.hypot(*(self._gradients.get(layer, 0.0) for layer in _layers(params)))

    def _multiply(self, params, factor):
        for layer in _layers(self._with_gradient(params)):
            self._gradients[layer] = self._gradients[layer] * factor if factor else 0.0


def _layers(params):
    return [layer for layer in (BODY, HEAD) if params & layer]
