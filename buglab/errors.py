"""The errors that buglab raises on purpose. Each message names the cause."""


class BuglabError(Exception):
    """The base of the errors below."""


class UsageError(BuglabError):
    """Bad usage or unreadable input. Exit code 2."""


class CannotJudge(BuglabError):
    """The script failed, timed out, did no training or does not repeat. Exit code 3."""
