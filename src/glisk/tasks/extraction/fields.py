"""The named, typed values that `--fields` and `--field` ask for."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Self

from glisk.errors import InputError
from glisk.tasks.extraction.printed import DATE_ORDERS
from glisk.utils.types import Json


class Kind(Enum):
    TEXT = "text"
    DATE = "date"
    NUMBER = "number"
    INTEGER = "integer"
    BOOLEAN = "boolean"
    CHOICE = "choice"


TYPE_NAMES = [kind.value for kind in Kind if kind is not Kind.CHOICE]
ALIASES = {"": "text", "string": "text", "str": "text", "int": "integer", "bool": "boolean"}
MAX_FIELDS = MAX_CHOICES = 100
CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Under any other keyword, a schema may tie one property to another.
FLAT_KEYWORDS = {
    *"type properties required additionalProperties title description $schema $id".split()
}


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind = Kind.TEXT
    choices: tuple[str, ...] = ()
    description: str = ""

    @classmethod
    def parse(cls, text: str, description: str = "") -> Self:
        """Reads NAME, NAME:TYPE, or NAME:CHOICE/CHOICE."""
        name, _, kind = (part.strip() for part in text.partition(":"))
        if not name:
            raise InputError("there is a field with no name")
        if "/" in kind:
            choices = tuple(choice.strip() for choice in kind.split("/"))
            if (
                not all(choices)
                or not len({each.casefold() for each in choices}) == len(choices) <= MAX_CHOICES
            ):
                raise InputError(
                    f"{name} needs up to {MAX_CHOICES} different choices, like red/green"
                )
            return cls(name, Kind.CHOICE, choices, description)
        if (kind := ALIASES.get(kind.lower(), kind.lower())) not in TYPE_NAMES:
            raise InputError(
                f"{name}'s type must be one of {', '.join(TYPE_NAMES)}, or choices like a/b"
            )
        return cls(name, Kind(kind), (), description)

    @property
    def words(self) -> list[str]:
        """Those of its name, which may be in snake case or in camel case."""
        spaced = re.sub(r"[_-]", " ", CAMEL_HUMP.sub(" ", self.name))
        return [word if word.isupper() else word.lower() for word in spaced.split()] or [self.name]


@dataclass(frozen=True)
class Fields:
    each: Sequence[Field]
    date_order: str | None = None
    decimal_mark: str | None = None

    @classmethod
    def parse(
        cls,
        listed: str | None,
        described: Iterable[str] = (),
        date_order: str | None = None,
        decimal_mark: str | None = None,
    ) -> Self:
        """Reads a list like shop,total:number, and single ones like total:number=what was paid."""
        fields = [] if listed is None else list(map(Field.parse, listed.split(",")))
        for text in described:
            head, _, description = text.partition("=")
            fields.append(Field.parse(head, description.strip()))
        names = [field.name for field in fields]
        if not 0 < len(names) <= MAX_FIELDS:
            raise InputError(f"there must be 1 to {MAX_FIELDS} fields")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the fields have {twice[0]} twice")
        if date_order not in (None, *DATE_ORDERS) or decimal_mark not in (None, ".", ","):
            raise InputError(
                f"date_order is one of {', '.join(DATE_ORDERS)}, and decimal_mark . or ,"
            )
        return cls(fields, date_order, decimal_mark)

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.each]


def schema_booleans(schema: Json) -> Fields | None:
    """Returns the properties of a flat schema that may freely be true or false, if it has any."""
    properties = schema.get("properties")
    if not isinstance(properties, dict) or schema.keys() - FLAT_KEYWORDS:
        return None
    fields = [
        Field(name, Kind.BOOLEAN, description=str(node.get("description", "")))
        for name, node in properties.items()
        if isinstance(node, dict)
        and node.get("type") == "boolean"
        and not node.keys() & {"const", "enum"}
    ]
    return Fields(fields) if fields else None
