"""Telling kinds of hardware apart, so that a mutant and its reference round alike."""

import collections
import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass

from buglab.execution import devices

_CPU_FACTS = ("model name", "flags", "CPU part", "Features")


@dataclass(frozen=True)
class NodeKind:
    cpu: tuple[str, ...]
    software: tuple[str, ...]
    gpu: str = ""
    has_bf16: bool = False


def kind_here(with_gpu: bool) -> NodeKind:
    facts: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for name, _, value in (line.partition(":") for line in lines):
            if name.strip() in _CPU_FACTS:
                facts.setdefault(name.strip(), value.strip())
    cpu = (platform.machine(), *facts.values(), os.environ.get("ATEN_CPU_CAPABILITY", ""))
    software = tuple(map(importlib.metadata.version, ("torch", "numpy")))
    if not with_gpu:
        return NodeKind(cpu, software)
    gpus = devices.list_gpus()
    if not gpus.found:
        raise LookupError(gpus.why_none)
    return NodeKind(cpu, software, gpus.found[0].name, gpus.found[0].has_bf16)


def most_plentiful(nodes: Iterable[tuple[NodeKind, int]]) -> NodeKind | None:
    """The kind with the most job slots in all, given each node's kind and number of slots."""
    slots: collections.Counter[NodeKind] = collections.Counter()
    for kind, count in nodes:
        slots[kind] += count
    # Ties go the same way in every run.
    return max(slots, key=lambda kind: (slots[kind], repr(kind)), default=None)
