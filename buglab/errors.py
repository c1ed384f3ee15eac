"""The errors that buglab raises on purpose. Each message names the cause."""

import difflib
from collections.abc import Iterable

_MOST_SUGGESTED = 3


class BuglabError(Exception):
    """The base of the errors below."""


class UsageError(BuglabError):
    """Bad usage or unreadable input. Exit code 2."""


class CannotJudge(BuglabError):
    """The script failed, timed out, did no training or does not repeat. Exit code 3."""


def unknown_name(kind: str, name: str, known: Iterable[str], where: str = "") -> UsageError:
    """The error for a misspelt name: "unknown rule 'x'; the nearest are a, b, c"."""
    names, wanted = sorted(known), name.lower().replace("_", "-")
    similar = difflib.get_close_matches(wanted, names, _MOST_SUGGESTED)
    containing = [other for other in names if wanted and wanted in other]
    nearest = list(dict.fromkeys(containing + similar))[:_MOST_SUGGESTED]
    if len(names) <= _MOST_SUGGESTED:
        nearest += [other for other in names if other not in nearest]
    nearest = nearest or difflib.get_close_matches(wanted, names, _MOST_SUGGESTED, cutoff=0)
    message = f"unknown {kind} {name!r}"
    if nearest:
        message += f"; the nearest {'is' if len(nearest) == 1 else 'are'} {', '.join(nearest)}"
    return UsageError(f"{where}: {message}" if where else message)
