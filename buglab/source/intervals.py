"""Finds conditions such as `step % 5000 == 0`, so that a shortened run can trigger them sooner."""

import ast

REMAINDER = "__buglab_remainder__"  # a built-in function, while a job is shortened
# Where a library tests the intervals that the script has given it, such as `eval_steps`.
LIBRARY_MODULES = ("transformers.trainer_callback",)


def route_intervals(tree: ast.Module) -> None:
    """Turn each `a % b` that is tested for equality or truth into a call of `REMAINDER`.

    The call also gets the expression's line and column. Every position stays as it was.
    """
    tested = {id(each) for node in ast.walk(tree) for each in _tested_by(node)}

    class Router(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            self.generic_visit(node)
            if id(node) not in tested or not isinstance(node.op, ast.Mod):
                return node
            position = ast.Constant(node.lineno), ast.Constant(node.col_offset)
            call = ast.Call(ast.Name(REMAINDER, ast.Load()), [node.left, node.right, *position], [])
            return ast.fix_missing_locations(ast.copy_location(call, node))

        def visit_Assert(self, node: ast.Assert) -> ast.Assert:
            return node

    Router().visit(tree)


def _tested_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
            return [node.left, *node.comparators]
        case ast.Compare(ops=[ast.Gt()], comparators=[ast.Constant(value=0)]):
            return [node.left]
        case ast.UnaryOp(op=ast.Not()):
            return [node.operand]
        case ast.If(test=ast.BoolOp(values=values)):
            return values
        case ast.If(test=test) | ast.IfExp(test=test):
            return [test]
    return []
