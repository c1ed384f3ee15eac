"""Making a user's text safe to show in a terminal or a file."""

import re

# Controls, which a terminal would obey; then what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Keeps tabs and line feeds, and spells out the rest."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
