"""`--fields`: the model copies each value as it is printed, and it is normalised afterwards.

A grammar that forced a date's format would turn 25/12/2018 into 2512-01-18, since a model copies
digits in the order in which it sees them.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from glisk.errors import InputError
from glisk.tasks.extraction.printed import UnclearValueError, read_date, read_number
from glisk.utils.types import Json

SCHEMAS: dict[str, Json] = {
    "text": {"type": "string", "maxLength": 200},
    "date": {"type": "string", "maxLength": 40},
    "number": {"type": "string", "maxLength": 30},
    "integer": {"type": "string", "maxLength": 30},
    "boolean": {"type": "boolean"},
}
DIGITS = {"type": "string", "pattern": "^-?[0-9][0-9.,]{0,28}$"}  # Or a count comes out in words.
VIDEO_SCHEMAS = SCHEMAS | {"number": DIGITS, "integer": DIGITS}
ALIASES = {"": "text", "string": "text", "str": "text", "int": "integer", "bool": "boolean"}


@dataclass(frozen=True)
class Fields:
    """The names and types of the values that a model is asked for."""

    kinds: Mapping[str, str]  # By name.
    date_order: str | None = None
    decimal_mark: str | None = None
    is_video: bool = False  # In which a value is more often counted or judged than printed.

    @classmethod
    def parse(cls, text: str, date_order: str | None, decimal_mark: str | None) -> Self:
        """Reads a list like shop,date:date,total:number."""
        kinds: dict[str, str] = {}
        for item in text.split(","):
            name, _, kind = (part.strip() for part in item.partition(":"))
            kind = ALIASES.get(kind.lower(), kind.lower())
            if not name:
                raise InputError("--fields has a field with no name")
            if name in kinds:
                raise InputError(f"--fields has {name} twice")
            if kind not in SCHEMAS:
                raise InputError(f"--fields: {name}'s type must be one of {', '.join(SCHEMAS)}")
            kinds[name] = kind
        return cls(kinds, date_order, decimal_mark)

    @property
    def schema(self) -> Json:
        schemas = VIDEO_SCHEMAS if self.is_video else SCHEMAS
        return {
            "type": "object",
            "properties": {name: schemas[kind] for name, kind in self.kinds.items()},
            "required": list(self.kinds),
            "additionalProperties": False,
        }

    @property
    def prompt(self) -> str:
        names = ", ".join(json.dumps(name, ensure_ascii=False) for name in self.kinds)
        if self.is_video:
            return f"Give these fields as JSON: {names}."
        return f"Give these fields as JSON, each exactly as it is printed: {names}."

    def normalised(self, answer: Json) -> tuple[Json, dict[str, str]]:
        """Returns the values, and by name what is wrong with those that stay as printed."""
        values = dict(answer)
        flags = {}
        for name, printed in answer.items():
            try:
                values[name] = self._read(self.kinds[name], printed)
            except UnclearValueError as error:
                flags[name] = str(error)
        return values, flags

    def _read(self, kind: str, printed: str | bool) -> object:
        if isinstance(printed, bool):
            return printed
        if not printed.strip():
            raise UnclearValueError("not found")
        if kind == "text":
            return printed.strip()
        if kind == "date":
            return read_date(printed, self.date_order)
        number = read_number(printed, self.decimal_mark)
        if kind == "integer" and number != int(number):
            raise UnclearValueError("not a whole number")
        return number
