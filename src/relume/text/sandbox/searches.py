"""Ends a template's search once it has found its answer.

Gemma 4's template has no `break`: it sets a flag, and lets the other turns pass idly. It does so for each message,
which would take a time that grows with the square of a chat's length.
"""

from jinja2 import nodes


def idle_branch(loop: nodes.For) -> list[nodes.Node] | None:
    """An empty branch that, once a turn takes it, all later turns would take too."""
    if loop.test or loop.else_:  # a filter can call a macro that sets the flag, and Jinja runs `else` after a `break`
        return None
    match loop.body:
        case [nodes.If(test=flag, body=[]) as choice] if _is_flag(flag, loop):
            return choice.body
        case [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) as choice] if _is_flag(flag, loop):
            return choice.else_
    return None


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Whether it is like `search.found`, which only the loop's body can change."""
    match test:
        case nodes.Getattr(node=nodes.Name(name=name)) if isinstance(loop.target, nodes.Name):
            return name not in ("loop", loop.target.name)
    return False
