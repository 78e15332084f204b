"""Puts the meter into a template's syntax tree, wherever Jinja has no hook for it.

The filters that this adds are defined in `environment.py`. Their names have a space, so no template can spell them.
"""

from jinja2 import TemplateSyntaxError, nodes
from jinja2.visitor import NodeTransformer

from relume.text.sandbox.meter import COPIED_PER_STEP, ITEM_STEPS, MAX_BITS
from relume.text.sandbox.searches import idle_branch

_REPEATED = (nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)
_CALLING = (nodes.Getattr, nodes.Getitem, nodes.Filter, nodes.Test, nodes.TemplateData)
_KEEPING = (nodes.Assign, nodes.Pair, *_REPEATED)  # each may leave a little memory in use
_PAYING = 4  # the steps that paying takes


def with_meter(tree: nodes.Template) -> nodes.Template:
    idle_branches = [branch for loop in tree.find_all(nodes.For) if (branch := idle_branch(loop)) is not None]
    for node in [*tree.find_all((nodes.If, *_REPEATED))]:
        if isinstance(node, nodes.If):
            for branch in (node.body, node.else_):
                if not all(map(_sets_flag, branch)):
                    _pay_on_entry(branch)
        elif isinstance(node, nodes.For):
            _pay_for_turns(node)
        elif isinstance(node, _REPEATED):
            # A call looks up every name in the body, also those in branches that it will not take.
            _pay_on_entry(node.body, _steps(node) + len([*node.find_all(nodes.Name)]))
    for branch in idle_branches:  # only now, since a loop with a `break` pays for each turn apart, which is slower
        branch.append(nodes.Break())
    _Rewriter().visit(tree)
    tree.set_lineno(1)
    return tree


def _sets_flag(node: nodes.Node) -> bool:
    """As a search does that has found something. It keeps no memory, and is paid for with the branch's test."""
    return isinstance(node, nodes.Assign) and isinstance(node.target, nodes.NSRef) and _is_short(node.node)


def _is_short(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and not (isinstance(node.value, str) and len(node.value) > COPIED_PER_STEP)


def _pay_on_entry(body: list[nodes.Node], more: int = 0) -> None:
    if steps := more + sum(map(_steps, body)):
        body.insert(0, nodes.ExprStmt(_metered("steps", nodes.Const(steps + _PAYING))))


def _pay_for_turns(loop: nodes.For) -> None:
    # A turn also clears every variable that the body may set.
    entry = 1 + _steps(loop.target) + len([*loop.find_all(nodes.Name)]) // 8
    test = _steps(loop.test) if loop.test else 0
    if loop.recursive or loop.find(nodes.Break):
        _pay_on_entry(loop.body, entry + sum(map(_steps, loop.else_)))
        _pay_on_entry(loop.else_)
        if loop.test:  # it also runs for the items that it keeps from the body
            loop.test = nodes.Or(_metered("steps", nodes.Const(entry + test + _PAYING)), loop.test)
    else:  # all turns at once, which makes them quicker
        only_looks = all(isinstance(node, nodes.If) for node in loop.body)
        steps = entry + test + sum(map(_steps, loop.body))
        loop.iter = _metered("turns", loop.iter, nodes.Const(steps), nodes.Const(only_looks))  # type: ignore[arg-type]


def _steps(node: nodes.Node) -> int:
    """Of passing it once. A branch, and the body of a loop or macro, pays for itself."""
    if isinstance(node, nodes.Const):
        return 1 + len(node.value) // COPIED_PER_STEP if isinstance(node.value, str) else 1
    apart = ("body", "else_") if isinstance(node, nodes.If) else ("body",) if isinstance(node, _REPEATED) else ()
    own = ITEM_STEPS if isinstance(node, _KEEPING) else 4 if isinstance(node, _CALLING) else 1
    if isinstance(node, nodes.If):
        own += sum(map(_sets_flag, (*node.body, *node.else_)))
    return own + sum(map(_steps, node.iter_child_nodes(exclude=apart)))


def _metered(name: str, value: nodes.Expr, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, f"metered {name}", list(args), [], None, None)


def _is_constant(node: nodes.Node) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple):
        return all(isinstance(item, nodes.Const) for item in node.items)
    return isinstance(node, nodes.Const)


class _Rewriter(NodeTransformer):
    def visit(self, node: nodes.Node) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.EvalContextModifier():
                raise TemplateSyntaxError("autoescape is for HTML, and not supported", node.lineno)
            case nodes.Const(value=int(number)) if number.bit_length() > MAX_BITS:
                raise TemplateSyntaxError(f"a number has over {MAX_BITS:,} bits", node.lineno)
            case nodes.Output():
                node.nodes = [
                    each if isinstance(each, nodes.TemplateData) else _metered("text", each) for each in node.nodes
                ]
            case nodes.Concat():
                return _metered("concat", *node.nodes)
            case nodes.Pair() if not _is_constant(node.key):
                node.key = _metered("key", node.key)
            case nodes.Getitem(arg=nodes.Slice()) | nodes.Dict() | nodes.List() | nodes.Tuple(ctx="load"):
                return _metered("value", node)
            case nodes.Compare():
                return _comparison(node)
        return node


def _comparison(node: nodes.Compare) -> nodes.Expr:
    first, *others = node.ops
    if others:
        node.expr = _metered("key", node.expr)
        for operand in node.ops:
            operand.expr = _metered("key", operand.expr)
        return node
    if first.op in ("in", "notin"):
        found: nodes.Expr = nodes.Test(node.expr, "in", [first.expr], [], None, None)
        if _is_short(node.expr):
            found = _metered("contains", first.expr, node.expr)
        return found if first.op == "in" else nodes.Not(found)
    if not (_is_constant(node.expr) or _is_constant(first.expr)):
        node.expr = _metered("key", node.expr)
    return node
