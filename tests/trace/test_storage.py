import dataclasses
import json
import math
import typing
import zlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from buglab.errors import UsageError
from buglab.trace import events, ranks, storage
from buglab.trace.model import Trace
from buglab.trace.sites import Site
from buglab.trace.storage import Decoder, Encoder, field_types

KINDS = events.Event.__subclasses__()
KINDS = [kind for kind in KINDS if (vars(events) | vars(ranks)).get(kind.__name__) is kind]
STACK = (Site("train.py", 3, 4, "main", "loss.backward()"),)
RESTORE = events.Restore(1, STACK, events.StateKind.SCALER)
TRACE = Trace(
    events=[events.Update(1, STACK, lrs=(0.1,)), RESTORE, events.Printed(1, STACK, "é 0.5")]
)


def values_of(hint):
    """Any value that the annotation allows, with every field of a record filled in."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is events.Event:
        return st.one_of(*map(values_of, KINDS))
    if hint == list[Trace]:  # rank 0's peers, which have none of their own
        fields = {name: values_of(h) for name, h in field_types(Trace).items() if h != hint}
        return st.lists(st.builds(Trace, **fields), max_size=1)
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values_of(h) for name, h in field_types(hint).items()})
    if origin is list or Ellipsis in arguments:
        return st.lists(values_of(arguments[0]), max_size=3).map(origin)
    if hint is str:
        return st.text('a é"\\\r\n\u2028\0\udc80😀', max_size=6)
    return st.from_type(hint)


QUICK = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)


@settings(QUICK, max_examples=25)
@given(values_of(Trace))
def test_any_trace_comes_back_as_it_was(trace):
    # By `repr`, which tells a list from a tuple and holds NaN equal to itself.
    assert repr(storage.loads(storage.dumps(trace))) == repr(trace)


@settings(QUICK, max_examples=5)
@given(st.tuples(*map(values_of, KINDS)))
def test_every_kind_of_event_comes_back_as_it_was(each_kind):
    assert repr(storage.loads(storage.dumps(Trace(events=[*each_kind]))).events) == repr(
        [*each_kind]
    )


@dataclasses.dataclass
class Layer:
    built_at: tuple[Site, ...] = ()


@dataclasses.dataclass
class Nested:
    layers: dict[str, list[Layer | None]]
    by_rank: dict[int, tuple[events.StateKind, bytes, events.Summary | None]]
    by_kind: dict[events.StateKind, Layer]


@settings(QUICK, max_examples=20)
@given(st.from_type(Nested))
def test_nested_dataclasses_dicts_and_enums_need_only_be_declared(record):
    record.layers["first"] = [Layer(STACK), None]
    encoder = Encoder()
    stored = json.loads(json.dumps(encoder.mapping(record)))
    assert repr(Decoder(encoder.sites, encoder.stacks, {}).record(Nested, stored)) == repr(record)


def test_a_long_trace_keeps_its_order_and_shares_equal_stacks():
    trace = Trace(events=[events.Loss(n, (*STACK,), value=math.inf) for n in range(9000)])
    loaded = storage.loads(storage.dumps(trace))
    assert loaded == trace
    assert len({id(event.stack) for event in loaded.events}) == 1


def test_a_file_reads_after_git_or_an_editor_has_changed_its_line_ends(tmp_path):
    path = tmp_path / "baseline"
    path.write_bytes(storage.dumps(TRACE).replace("\n", "\r\n").encode("utf-8-sig"))
    assert storage.is_trace(path) and storage.load(path) == TRACE


def test_a_cut_anywhere_is_noticed():
    text = storage.dumps(TRACE)
    for length in range(1, len(text) - 1):
        with pytest.raises(UsageError, match="truncated or damaged"):
            storage.loads(text[:length])


def test_a_change_anywhere_is_noticed():
    text = storage.dumps(TRACE)
    for index, character in enumerate(text):
        for other in {"7", "\ufffd"} - {character}:
            with pytest.raises(UsageError):
                storage.loads(text[:index] + other + text[index + 1 :])


def rewritten(*replacements):
    """The file as another version of buglab would have written it."""
    lines = storage.dumps(TRACE).splitlines()[:-1]
    for old, new in replacements:
        assert old in "".join(lines)
        lines = [line.replace(old, new) for line in lines]
    footer = {"events": len(lines) - 1, "crc32": zlib.crc32("".join(lines).encode())}
    return "\n".join([*lines, json.dumps(footer)])


@pytest.mark.parametrize(
    "change",
    [
        (f'"format":{storage.FORMAT}', '"format":99'),
        ("Printed", "Logged"),
        ("peak_rss", "peak_heap"),
        ('"scaler"', '"sampler"'),
    ],
)
def test_a_newer_file_asks_for_an_upgrade(change):
    with pytest.raises(UsageError, match="upgrade buglab"):
        storage.loads(rewritten(change))


def test_fields_that_an_older_file_lacks_get_their_defaults():
    older = rewritten((',"peak_rss":0', ""), (',"text"]', "]"), (',"\\u00e9 0.5"', ""))
    assert storage.loads(older) == Trace(events=[*TRACE.events[:2], events.Printed(1, STACK)])


@pytest.mark.parametrize("data", [b"", b"import torch\n", b'{"cells": []}', b"\x80\x02\xff"])
def test_another_kind_of_file_is_no_baseline(tmp_path, data):
    (path := tmp_path / "file").write_bytes(data)
    assert not storage.is_trace(path)
    with pytest.raises(UsageError, match="not a buglab baseline"):
        storage.load(path)


def test_a_missing_or_huge_file_is_refused_unread(tmp_path):
    with pytest.raises(UsageError, match="cannot read"):
        storage.load(tmp_path / "file")
    with (tmp_path / "file").open("wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="record fewer steps"):
        storage.load(tmp_path / "file")


def test_text_that_looks_like_the_gap_between_two_events_is_stored_whole():
    trace = Trace(events=[events.Printed(0, (), text) for text in ("a", "],[", '],["', "b")])
    assert storage.loads(storage.dumps(trace)) == trace
