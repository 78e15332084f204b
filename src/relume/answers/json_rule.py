"""A JSON schema as a rule of a grammar."""

import json

from relume.answers.tools import Schema

# Free whitespace lets a small model write blanks until its budget ends.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Schema, strict: bool = True) -> str:
    """Unless `strict`, keywords that no grammar can enforce are passed over."""
    options = _LAYOUT if strict else _LAYOUT | {"lenient": True, "coerce_one_of": True}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
