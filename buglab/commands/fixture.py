"""What the pytest plugin's fixture gives a test."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from buglab.commands import api
from buglab.commands.presenting import shown_path
from buglab.commands.results import CheckResult, DiffResult, Result
from buglab.commands.targets import Named, baseline_path
from buglab.errors import BuglabError, UsageError
from buglab.execution.runner import Runner

UPDATE_FLAG = "--buglab-update"

__tracebackhide__ = True
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _with_parameters_of(
    function: Callable[_P, _R],
) -> Callable[[Callable[..., _R]], Callable[Concatenate[Any, _P], _R]]:
    """Tell type checkers and editors that a method takes what this function does."""
    return lambda method: method


class Gate:
    """`tell` is given each result that passes and has more to say, for pytest's summary."""

    def __init__(
        self,
        runner: Runner,
        root: Path,
        baselines: Iterator[Path],
        update: bool,
        tell: Callable[[Result], None],
    ) -> None:
        self._runner, self._root, self._baselines = runner, root, baselines
        self._update, self._tell = update, tell

    @_with_parameters_of(api.check)
    def assert_clean(self, target: Named, **options: Any) -> CheckResult:
        """Fail unless `buglab.check` is clean. `out` is a path from pytest's root directory."""
        if options.get("out") is not None:
            options["out"] = shown_path(self._root / options["out"])
        with _ApiCall(self._runner):
            result = api.check(self._locate(target), **options)
        if not result.clean:
            raise AssertionError(str(result))
        if any(
            (result.findings, result.fixes, result.suppressed, result.not_reached, result.notes)
        ):
            self._tell(result)
        return result

    @_with_parameters_of(api.diff)
    def assert_same(self, old: Named, new: Named | None = None, **options: Any) -> DiffResult:
        """Fail unless `buglab.diff` finds no difference."""
        with _ApiCall(self._runner):
            result = api.diff(self._locate(old), new and self._locate(new), **options)
        return self._require_same(result)

    def assert_matches_baseline(
        self,
        target: Named,
        *,
        baseline: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        new_args: Sequence[str] | None = None,
        exact: bool = False,
        ignore: Sequence[str] = (),
        **options: Any,
    ) -> None:
        """Fail unless the loop trains as it did when `pytest --buglab-update` last ran.

        `new_args` are added when comparing, and not when recording. The other options are those of
        `buglab.record`.
        """
        path = Path(shown_path(self._root / (baseline or next(self._baselines))))
        located = self._locate(target)
        with _ApiCall(self._runner):
            if self._update:
                self._tell(api.record(located, path, args=args, **options))
                return
            if not path.exists():
                raise AssertionError(
                    f"there is no baseline {path}; `pytest {UPDATE_FLAG}` writes it"
                )
            if baseline_path(path) is None:
                raise UsageError(f"{path} is not a baseline")
            result = api.diff(
                path, located, args=args, new_args=new_args, exact=exact, ignore=ignore, **options
            )
        self._require_same(result, f"\n\nIf the change is intended, run `pytest {UPDATE_FLAG}`.")

    def _require_same(self, result: DiffResult, advice: str = "") -> DiffResult:
        if not result.same:
            raise AssertionError(f"{result}{advice}")
        remarks = result.findings, result.suppressed, result.uncompared, result.notes
        if result.rounding_from is not None or result.unexercised or any(remarks):
            self._tell(result)
        return result

    def _locate(self, target: Named) -> Named:
        """So that a test passes from whichever folder pytest was started in."""
        if isinstance(target, str | os.PathLike) and not os.path.exists(target):
            from_root = self._root / target
            if from_root.exists():
                return shown_path(from_root)
        return target


@dataclass
class _ApiCall:
    """Lends the API the session's runner, and keeps buglab's frames out of the test's failure."""

    runner: Runner

    def __enter__(self) -> None:
        api.shared_runner.set(self.runner)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        api.shared_runner.set(None)
        if isinstance(error, BuglabError):
            raise error.with_traceback(None) from None
