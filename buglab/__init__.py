"""Mutation testing and regression checks for PyTorch training loops.

Only the names in `__all__` are public. Importing this package imports neither torch nor pandas.
"""

from typing import TYPE_CHECKING

from buglab.errors import BuglabError, CannotJudge, UsageError

__all__ = [
    "BuglabError",
    "CannotJudge",
    "CheckResult",
    "DiffResult",
    "Difference",
    "Finding",
    "Location",
    "RecordResult",
    "UsageError",
    "check",
    "diff",
    "record",
]

if TYPE_CHECKING:
    from buglab.commands.api import check, diff, record
    from buglab.commands.details import Difference, Finding, Location
    from buglab.commands.results import CheckResult, DiffResult, RecordResult
else:
    # Every worker and every pytest session imports this package, and few of them use these names.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'buglab' has no attribute {name!r}")
        from buglab.commands import api, details, results

        module = api if name.islower() else results if name.endswith("Result") else details
        return getattr(module, name)

    def __dir__():
        return sorted({*globals(), *__all__})
