"""Turning the trace's records into JSON values and back, guided by their annotations."""

import base64
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, get_args, get_origin, get_type_hints

from buglab.trace.sites import Site, Stack

Convert = Callable[[Any], Any]


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


class Encoder:
    """Stacks repeat on every step, so records refer to them by number."""

    def __init__(self) -> None:
        self._sites: dict[Site, int] = {}
        self._numbers: dict[int, int] = {}
        self._numbered: list[Stack] = []  # keeps each id above in use
        self._plans: dict[type, list[tuple[str, Convert | None]]] = {}
        self.stacks: list[list[int]] = []

    @property
    def sites(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(site) for site in self._sites]

    def row(self, record: Any) -> list[Any]:
        kind = type(record)
        if kind not in self._plans:
            hints = field_types(kind).items()
            self._plans[kind] = [(name, self._converter(hint)) for name, hint in hints]
        return [
            convert(getattr(record, name)) if convert else getattr(record, name)
            for name, convert in self._plans[kind]
        ]

    def mapping(self, record: Any) -> dict[str, Any]:
        return dict(zip(field_types(type(record)), self.row(record), strict=True))

    def _converter(self, hint: Any) -> Convert | None:
        if hint == Stack:
            return self._stack_number
        if hint is bytes:
            return lambda value: base64.b64encode(value).decode("ascii")
        return None

    def _stack_number(self, stack: Stack) -> int:
        number = self._numbers.get(id(stack))
        if number is None:
            number = self._numbers[id(stack)] = len(self.stacks)
            self._numbered.append(stack)
            self.stacks.append([self._sites.setdefault(site, len(self._sites)) for site in stack])
        return number


class Decoder:
    """Raises TypeError, ValueError or LookupError on values that no encoder wrote."""

    def __init__(self, sites: list[dict[str, Any]], stacks: list[list[int]]) -> None:
        self._stacks: list[Stack] = []
        known = [self.record(Site, site) for site in sites]
        # Equal stacks become one object, which analysis then groups by identity.
        unique: dict[Stack, Stack] = {}
        for numbers in stacks:
            stack = tuple(known[number] for number in numbers)
            self._stacks.append(unique.setdefault(stack, stack))

    def record(self, kind: type, mapping: dict[str, Any]) -> Any:
        return self.reader(kind, list(mapping))(list(mapping.values()))

    def reader(self, kind: type, names: list[str]) -> Callable[[list[Any]], Any]:
        """Fields that the file lacks get their defaults."""
        plan = [(name, self.converter(field_types(kind)[name])) for name in names]
        return lambda row: kind(
            **{name: convert(value) for (name, convert), value in zip(plan, row, strict=True)}
        )

    def converter(self, hint: Any) -> Convert:
        origin, arguments = get_origin(hint), get_args(hint)
        if hint == Stack:
            return lambda number: self._stacks[number]
        if hint is bytes:
            return base64.b64decode
        if dataclasses.is_dataclass(hint) and isinstance(hint, type):
            return functools.partial(self.record, hint)
        if type(None) in arguments:
            present = self.converter(arguments[0])
            return lambda value: None if value is None else present(value)
        if origin is tuple and Ellipsis not in arguments:
            parts = [self.converter(argument) for argument in arguments]
            return lambda values: tuple(f(v) for f, v in zip(parts, values, strict=True))
        if origin in (tuple, list):
            item = self.converter(arguments[0])
            return lambda values: origin(map(item, values))
        if origin is dict:
            item = self.converter(arguments[1])
            return lambda values: {key: item(value) for key, value in dict(values).items()}
        return hint if hint in (int, float, bool) else str
