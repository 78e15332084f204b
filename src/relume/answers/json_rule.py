"""A JSON schema as a rule of a grammar."""

import json

from relume.answers.tools import Schema


def json_rule(schema: Schema, strict: bool = True) -> str:
    """Unless `strict`, keywords that no grammar can enforce are passed over. The layout is not the client's to set."""
    return f"%json {json.dumps(schema | {'x-guidance': {'lenient': not strict}})}"
