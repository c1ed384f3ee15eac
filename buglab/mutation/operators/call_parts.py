"""Reading and removing the arguments of a call."""

import libcst as cst


def argument(call: cst.Call, keyword: str, position: int | None = None) -> cst.Arg | None:
    for index, each in enumerate(call.args):
        if each.star:
            position = None
        elif each.keyword.value == keyword if each.keyword else index == position:
            return each
    return None


def text_of(node: cst.CSTNode | None) -> str | bytes | None:
    return node.evaluated_value if isinstance(node, cst.SimpleString) else None


def with_only(call: cst.Call, kept: list[cst.Arg]) -> cst.Call:
    """The call with only these arguments. It keeps its trailing comma, if it had one."""
    last = call.args[-1]
    if kept and kept[-1] is not last:
        ending = {"comma": last.comma, "whitespace_after_arg": last.whitespace_after_arg}
        kept = [*kept[:-1], kept[-1].with_changes(**ending)]
    return call.with_changes(args=kept)
