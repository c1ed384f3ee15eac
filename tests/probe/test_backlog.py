"""Work that is put off, or done in batches, gives what it would have given at once."""

import numpy as np
from probe.scripts import script
from xxhash import xxh3_64_intdigest

from buglab.trace import storage
from buglab.trace.events import Forward, GradGuard
from buglab.trace.model import Trace


def test_every_input_is_summarized_as_it_was_when_the_model_got_it(trace_of):
    trace = trace_of(
        script("""
        model, batch = nn.Linear(4, 1), torch.empty(1000, 4)
        for value in range(60):  # more bytes than can wait at once
            model(batch.fill_(value))
        """)
    )
    expected = [xxh3_64_intdigest(np.full(4000, value, "float32").data) for value in range(60)]
    assert [event.inputs[0] for event in trace.of(Forward)] == expected


def test_text_that_looks_like_the_gap_between_two_events_is_stored_whole():
    trace = Trace(events=[GradGuard(0, (), name=name) for name in ("a", "],[", '],["', "b")])
    assert [e.name for e in storage.loads(storage.dumps(trace)).events] == ["a", "],[", '],["', "b"]
