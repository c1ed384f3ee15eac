"""The error for a name that is not known."""

import difflib
from collections.abc import Iterable

from buglab.errors import UsageError

_MOST = 3


def unknown_name(kind: str, name: str, known: Iterable[str], where: str = "") -> UsageError:
    """For example: "train.py:3: unknown rule 'x'; the nearest are a, b, c"."""
    names, wanted = sorted(known), name.lower().replace("_", "-")
    similar = difflib.get_close_matches(wanted, names, _MOST)
    containing = [other for other in names if wanted and wanted in other]
    nearest = list(dict.fromkeys(containing + similar))[:_MOST]
    if len(names) <= _MOST:
        nearest += [other for other in names if other not in nearest]
    nearest = nearest or difflib.get_close_matches(wanted, names, _MOST, cutoff=0)
    message = f"unknown {kind} {name!r}"
    if nearest:
        message += f"; the nearest {'is' if len(nearest) == 1 else 'are'} {', '.join(nearest)}"
    return UsageError(f"{where}: {message}" if where else message)
