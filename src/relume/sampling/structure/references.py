"""What a `$ref` points to. Nothing outside the schema is ever opened."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT = "file:///schema"  # a name for a schema without `$id`, in a scheme that urljoin knows


class References:
    def __init__(self, root: Any) -> None:
        self._named: dict[str, Any] = {_ROOT: root}
        self._bases: dict[int, str] = {}  # by the id of a schema that has a `$ref`
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        waiting = [(root, _ROOT)]
        while waiting:
            node, base = waiting.pop()
            if isinstance(node, dict):
                name = node.get("id" if "draft-04" in draft else "$id")
                overridden = "draft-0" in draft and "$ref" in node and node is not root  # as it is up to draft 7
                base = self._note(node, base, None if overridden else name)
                waiting += [(child, base) for child in node.values()]
            elif isinstance(node, list):
                waiting += [(child, base) for child in node]

    def target(self, schema: dict[str, Any]) -> Any:
        """None if there is none."""
        if id(schema) not in self._bases:
            return None
        address, fragment = _join(self._bases[id(schema)], schema["$ref"])
        if not fragment.startswith("/"):
            return self._named.get(f"{address}#{fragment}" if fragment else address)
        node = self._named.get(address)
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
                node = node[int(step)]
            elif isinstance(node, dict):
                node = node.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return node

    def _note(self, node: dict[str, Any], base: str, name: Any) -> str:
        """Returns the base of what lies within."""
        if isinstance(name, str):
            base, fragment = _join(base, name)
            self._named.setdefault(f"{base}#{fragment}" if fragment else base, node)
        if isinstance(anchor := node.get("$anchor"), str):
            self._named.setdefault(f"{base}#{anchor}", node)
        if isinstance(node.get("$ref"), str):
            self._bases[id(node)] = base
        return base


def _join(base: str, reference: str) -> tuple[str, str]:
    address, fragment = (base, reference[1:]) if reference.startswith("#") else urldefrag(urljoin(base, reference))
    return address, fragment
