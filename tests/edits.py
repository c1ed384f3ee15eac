"""Tests write a faulty script as edits to a correct one."""


def replaced(source, edits, count=-1):
    """Apply each (old, new) pair in turn. An edit that matches nothing fails the test."""
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new, count)
    return source
