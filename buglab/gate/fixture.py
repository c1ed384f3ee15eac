"""What the pytest plugin's fixture gives a test."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from buglab.errors import BuglabError, UsageError
from buglab.execution.runner import Runner
from buglab.experiment.options import RunOptions
from buglab.gate import diff_inputs
from buglab.gate.check import check_target
from buglab.gate.diff import diff_sides
from buglab.gate.presenting import shown_path
from buglab.gate.record import record_target
from buglab.gate.results import CheckResult, RecordResult
from buglab.gate.targets import Named, baseline_path, resolve

UPDATE_FLAG = "--buglab-update"
T = TypeVar("T")

__tracebackhide__ = True


class Gate:
    def __init__(
        self,
        runner: Runner,
        root: Path,
        baselines: Iterator[Path],
        update: bool,
        recorded: Callable[[RecordResult], None],
    ) -> None:
        self._runner, self._root, self._baselines = runner, root, baselines
        self._update, self._recorded = update, recorded

    def assert_clean(
        self,
        target: Named,
        *,
        args: Sequence[str] = (),
        steps: int | None = None,
        timeout: float | None = None,
        ignore: Sequence[str] = (),
    ) -> CheckResult:
        """Fail unless `buglab.check` finds nothing."""
        result = _reported(
            lambda: check_target(
                resolve(self._locate(target), args),
                RunOptions(steps, timeout),
                ignore=ignore,
                runner=self._runner,
            )
        )
        if not result.clean:
            raise AssertionError(str(result))
        return result

    def assert_matches_baseline(
        self,
        target: Named,
        *,
        baseline: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        steps: int | None = None,
        timeout: float | None = None,
        exact: bool = False,
    ) -> None:
        """Fail unless the loop trains as it did when `pytest --buglab-update` last ran."""
        path = Path(shown_path(self._root / (baseline or next(self._baselines))))
        located, options = self._locate(target), _reported(lambda: RunOptions(steps, timeout))
        runner = self._runner
        if self._update:
            self._recorded(
                _reported(
                    lambda: record_target(resolve(located, args), path, options, runner=runner)
                )
            )
            return
        if not path.exists():
            raise AssertionError(f"there is no baseline {path}; `pytest {UPDATE_FLAG}` writes it")
        if baseline_path(path) is None:
            raise UsageError(f"{path} is not a baseline")
        result = _reported(
            lambda: diff_sides(
                *diff_inputs.pair(path, located, args, options), exact=exact, runner=runner
            )
        )
        if not result.same:
            raise AssertionError(
                f"{result}\n\nIf the change is intended, run `pytest {UPDATE_FLAG}`."
            )

    def _locate(self, target: Named) -> Named:
        """So that a test passes from whichever folder pytest was started in."""
        if isinstance(target, str | os.PathLike) and not os.path.exists(target):
            from_root = self._root / target
            if from_root.exists():
                return shown_path(from_root)
        return target


def _reported(work: Callable[[], T]) -> T:
    """Keeps buglab's own frames out of the test's failure."""
    try:
        return work()
    except BuglabError as error:
        raise error.with_traceback(None) from None
