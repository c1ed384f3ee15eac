"""Small facts about expressions."""

import libcst as cst


def as_operand(node: cst.BaseExpression) -> cst.BaseExpression:
    """In brackets, if it needs them to stand where a call stood."""
    if node.lpar or isinstance(node, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
