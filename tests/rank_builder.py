"""Build the trace of a job by acting out each rank's loop in turn, as `trace_builder` does one's.

def train(loop):
    loop.wrap()
    loop.train_steps(4)

assert find(job(train)) == []
"""

import struct
import zlib

import trace_builder
from trace_builder import BODY, HEAD, MODEL, Loop

from buglab.analysis.run import Run
from buglab.trace import events, ranks

LAYERS = {BODY: "body.weight", HEAD: "head.weight"}


def job(script, world=2):
    loops = [Rank(rank, world) for rank in range(world)]
    for loop in loops:
        script(loop)
    first, *peers = (loop.run().trace for loop in loops)
    first.peers = peers
    return Run(first)


def checksum(value):
    return zlib.crc32(repr(value).encode())


class Rank(Loop):
    """Its gradients are its own, unless the forward pass went through a wrapper that averages."""

    def __init__(self, rank, world):
        super().__init__()
        self.rank, self.world = rank, world
        self.trace.setup.rank, self.trace.setup.world_size = rank, world
        self.histories = {layer: ranks.History(name, 8) for layer, name in LAYERS.items()}
        self.trace.histories = list(self.histories.values())
        self._averages, self._computed, self._passes = False, {}, 0

    def here(self):
        return super().here(also_skip=__file__)

    def wrap(self, params=MODEL, *, shards=False, **fields):
        for layer in trace_builder._layers(params):
            standing = ranks.Standing.SHARDED if shards else ranks.Standing.AVERAGED
            self.histories[layer].standing = standing
        self.emit(ranks.Wrapped, group=tuple(range(self.world)), shards=shards, **fields)

    def collective(self, kind=ranks.Exchange.ALL_REDUCE, values=1, **fields):
        group = tuple(range(self.world))
        self.emit(ranks.Collective, kind=kind, values=values, group=group, **fields)

    def all_reduce_gradients(self, factor=None):
        """Leave the mean of the ranks' gradients, or their sum times `factor`."""
        self.collective(values=16, carries=ranks.Subject.GRADIENTS)
        total = sum(map(self._own_gradient, range(self.world)))
        self._gradients = dict.fromkeys(LAYERS, total * (factor or 1 / self.world))

    def set_weights(self, value):
        self._weights = dict.fromkeys(LAYERS, value)

    def scale_gradients(self, factor):
        self._multiply(MODEL, factor)
        self.emit(ranks.HandEdit, subject=ranks.Subject.GRADIENTS)

    def forward(self, params=MODEL, *, batch=None, rows=None, averages=True, **fields):
        """`rows` numbers the batch's rows. `averages=None` goes round the wrapper."""
        batch = self.world * next(self._batches) + self.rank if batch is None else batch
        forward = super().forward(params, batch=batch, **fields)
        if rows is not None:
            self.emit(events.InputRows, rows=len(rows), digests=struct.pack(f"{len(rows)}q", *rows))
        is_wrapped = any(self.trace.of(ranks.Wrapped))
        if forward.graph and is_wrapped and averages is not None:
            self.emit(ranks.WrapperCall, averages=averages)
        self._averages = is_wrapped and bool(averages)
        return forward

    def backward(self, reached=MODEL, **fields):
        self._passes += 1
        event = super().backward(reached, gradient=self._own_gradient(self.rank), **fields)
        for layer, history in self.histories.items():
            if self._averages and history.standing is ranks.Standing.AVERAGED:
                self._gradients[layer] = self._own_gradient((self.world - 1) / 2)
        self._computed = dict(self._gradients)
        return event

    def step(self, optimizer=0, **fields):
        before = dict(self._weights)
        own = self._own_gradient(self.rank)
        computed, applied = struct.pack("f", own), struct.pack("f", self._gradients[BODY])
        self.emit(ranks.GradientSketch, computed=computed, applied=applied)
        update = super().step(optimizer, **fields)
        update.sketch = struct.pack("2f", *self._weights.values())
        for layer, history in self.histories.items():
            history.initial = history.initial or checksum(before[layer])
            norms = self._computed[layer], self._gradients[layer]
            after = checksum(self._weights[layer])
            history.packed += ranks.MARK.pack(update.step, checksum(before[layer]), *norms, after)
        return update

    def _own_gradient(self, rank):
        return 2.0 + rank + self._passes
