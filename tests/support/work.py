"""Counts the work that some of our files do on text, so that a test can tell linear from quadratic without a clock."""

import sys


def work_of(action, *folders):
    """The lines run in these folders, and the characters of each text that a variable or an attribute there holds.

    A text counts when it is first seen, and again whenever it is passed to a function.
    """
    seen, total = {}, 0

    def trace(frame, event, _):
        nonlocal total
        if not any(f"/relume/{folder}/" in frame.f_code.co_filename for folder in folders):
            return None
        variables = frame.f_locals
        attributes = getattr(variables.get("self"), "__dict__", {})
        if event == "call":
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            total += sum(len(text) for name in names if isinstance(text := variables.get(name), str))
        for value in (*variables.values(), *attributes.values()):
            if isinstance(value, str) and id(value) not in seen:
                seen[id(value)] = value  # kept, so that no other text gets its id
                total += len(value)
        total += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return total


def assert_linear(action, *folders, size=100):
    """`action` takes a size."""
    small, large = (work_of(lambda count=count: action(count), *folders) for count in (size, 4 * size))
    assert small < large < 4.4 * small
