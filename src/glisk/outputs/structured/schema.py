"""Fits a JSON schema, as pydantic and zod write them, to what can be enforced token by token."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from glisk.chat.tools.schemas import as_list, branches

Node: TypeAlias = dict[str, Any]

NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
OTHER_SCHEMAS = "items prefixItems additionalItems additionalProperties anyOf oneOf allOf".split()
UNENFORCED = {
    *"uniqueItems contains minContains maxContains unevaluatedItems not if then else".split(),
    *"propertyNames dependentRequired dependentSchemas dependencies unevaluatedProperties".split(),
}
KEY_COUNTS = {"minProperties", "maxProperties"}
LOOSELY_ENFORCED = {"oneOf", *KEY_COUNTS}
# An object with one of these says something of the keys that it does not name.
ABOUT_OTHER_KEYS = {
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "if",
    "dependentSchemas",
}
# pydantic's Decimal. Without its lookahead, it would let a string have no digit.
DECIMAL_LOOKAHEAD = "^(?!^[-+.]*$)"
DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
BACKREFERENCE = re.compile(r"\\[1-9k]")


def relax(schema: object) -> bool:
    """Changes a schema in place. Returns whether an answer can now follow it and yet be invalid.

    An object that names its properties and is silent on others is closed to them.
    """
    nodes = list(_nodes(schema, schema))
    parts: set[int] = set()
    for node, root in nodes:
        if _is_composed(node):
            found = branches([node], root)
            parts |= {id(part) for part in found[1:]}
            if any(part.keys() & ABOUT_OTHER_KEYS for part in found):
                parts.add(id(node))
            elif names := [name for part in found for name in part.get("properties") or ()]:
                node["properties"] = dict.fromkeys(names, True) | node.get("properties", {})
    is_loose = False
    for node, _ in nodes:
        if id(node) not in parts:
            _close(node)
        is_loose |= _drop_unenforced(node)
    return is_loose


def _nodes(schema: object, root: Any) -> Iterator[tuple[Node, Node]]:
    """Yields each schema, with the one from which its references start."""
    if not isinstance(schema, dict):
        return
    root = schema if "$id" in schema else root
    yield schema, root
    children = [child for key in OTHER_SCHEMAS for child in as_list(schema.get(key))]
    for key in NAMED_SCHEMAS:
        children += schema[key].values() if isinstance(schema.get(key), dict) else ()
    for child in children:
        yield from _nodes(child, root)


def _is_composed(node: Node) -> bool:
    """Returns whether properties come from several schemas, so that none can be closed alone."""
    sources = sum(key in node for key in ("properties", "$ref", "anyOf", "oneOf"))
    return sources + len(as_list(node.get("allOf", []))) > 1


def _close(node: Node) -> None:
    properties = node.get("properties")
    if not properties or not isinstance(properties, dict) or node.keys() & ABOUT_OTHER_KEYS:
        return
    for name in as_list(node.get("required", [])):
        properties.setdefault(name, True)
    if len(properties) >= node.get("minProperties", 0):
        node["additionalProperties"] = False


def _drop_unenforced(node: Node) -> bool:
    dropped = [node.pop(keyword) for keyword in node.keys() & UNENFORCED]
    if node.get("properties"):  # llguidance counts only the keys that are not named.
        dropped += [node.pop(keyword) for keyword in node.keys() & KEY_COUNTS]
    pattern = node.get("pattern")
    if isinstance(pattern, str):
        node["pattern"] = _regular_part(pattern)
    return bool(dropped or node.keys() & LOOSELY_ENFORCED or node.get("pattern") != pattern)


def _regular_part(pattern: str) -> str:
    """Returns a pattern that matches as much or more, and that does not look around or back."""
    if pattern.startswith(DECIMAL_LOOKAHEAD):
        return DECIMAL
    kept = []
    depth = 0  # Of groups, within a lookaround.
    for token in REGEX_TOKEN.findall(pattern):
        if BACKREFERENCE.fullmatch(token):
            return ""
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
