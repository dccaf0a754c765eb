"""The text by which a tool is found."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ferrule._calls.tool import Tool
from ferrule._core import scrub
from ferrule._search.words import split_name
from ferrule._support.json_schema import target_of
from ferrule._support.lenient import as_dict, as_list

#: Small models read about this much, and remote ones refuse a text that is far longer.
MAX_PASSAGE = 2000

_SUBSCHEMAS = {"anyOf", "oneOf", "allOf", "items", "prefixItems", "contains", "additionalProperties", "then", "else"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}


class Document(NamedTuple):
    """Free of known secrets. They are hidden before words are split or cut, after which none would be recognised."""

    name: str
    description: str
    arguments: str

    @classmethod
    def of(cls, tool: Tool) -> Document:
        # The name on offer may have been cut short, or have lost letters that models do not take.
        name = tool.name if (own := tool.definition["name"]) in tool.name else f"{tool.name} {own}"
        return cls(scrub(name), scrub(tool.description), scrub("\n".join(_argument_texts(tool.input_schema))))

    def passage(self) -> str:
        """What is embedded."""
        return f"{split_name(self.name)}: {self.description}\n{self.arguments}"[:MAX_PASSAGE].strip()


def _argument_texts(root: dict[str, Any]) -> Iterator[str]:
    """Names, descriptions and allowed values, outermost first. A definition counts once, if anything refers to it."""
    schemas: list[object] = [root]
    seen = set()
    for schema in schemas:
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        for keyword, value in schema.items():
            if keyword == "properties":
                yield from map(str, as_dict(value))
            if keyword in ("description", "const", "enum"):
                yield from (text for text in as_list(value) or [value] if isinstance(text, str))
            elif keyword == "$ref":
                schemas.append(target_of(value, root))
            elif keyword in _SCHEMA_MAPS:
                schemas += as_dict(value).values()
            elif keyword in _SUBSCHEMAS:
                schemas += as_list(value) or [value]
