"""The dates in a JSON schema, which the model copies as they are printed and Glisk converts.

A grammar that forced the format would turn 25/12/2018 into 2512-01-18, since a model copies digits
in the order in which it sees them.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from glisk.tasks.extraction.printed import UnclearValueError, read_date, read_date_time, read_time
from glisk.utils.types import Json

FORMATS = ("date", "date-time", "time")
MAX_PRINTED_LENGTH = 40
CLOCKS = ("", "T%H:%M:%S", " %H:%M:%S", "T%H:%M", " %H:%M")
# By a date order, how a pattern may want a date written.
LAYOUTS = {
    order: [mark.join(parts) + clock for clock in CLOCKS for mark in "-/."]
    for order, parts in {
        "YMD": ("%Y", "%m", "%d"),
        "DMY": ("%d", "%m", "%Y"),
        "MDY": ("%m", "%d", "%Y"),
    }.items()
}
SAMPLES = (datetime(2018, 12, 25), datetime(2025, 12, 25))  # A pattern may fix the decade.
DATA_KEYWORDS = ("const", "default", "enum", "examples")  # Their values are not schemas.
NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
FORM_KEYWORDS = ("format", "pattern", "minLength", "maxLength")


@dataclass(frozen=True)
class SchemaDates:
    """A user's schema that has dates."""

    wanted: Json
    date_order: str | None = None
    prompt = "Give each date exactly as it is printed."

    @property
    def schema(self) -> Json:
        """The schema that the model follows, in which a date is any short text."""
        relaxed = copy.deepcopy(self.wanted)
        for node in list(date_nodes(relaxed)):
            for keyword in FORM_KEYWORDS:
                node.pop(keyword, None)
            node.setdefault("type", "string")
            node["maxLength"] = MAX_PRINTED_LENGTH
        return relaxed

    def normalised(self, answer: Any) -> tuple[Any, dict[str, str]]:
        """Returns the answer with its dates converted, and by path why any could not be."""
        root = {"answer": copy.deepcopy(answer)}
        flags = {}
        for path, node in self._dates_in(answer).items():
            *parents, last = "answer", *path
            holder = root
            for step in parents:
                holder = holder[step]
            try:
                holder[last] = self._convert(holder[last], node)
            except UnclearValueError as error:
                flags[".".join(map(str, path)) or "answer"] = str(error)
        return root["answer"], flags

    def _dates_in(self, answer: Any) -> dict[tuple[Any, ...], Json]:
        """Returns the path of each date in an answer, with its schema.

        jsonschema follows references and branches. Every date is made to fail, and so is reported.
        """
        from jsonschema import Draft202012Validator, ValidationError, validators
        from referencing import Registry

        def fail_dates(_: object, __: object, value: object, node: Json) -> Iterator[Any]:
            if isinstance(value, str) and _is_date(node):
                yield ValidationError("a date")

        def dates(errors: Iterable[Any]) -> Iterator[tuple[tuple[Any, ...], Json]]:
            for error in errors:
                yield from dates(error.context)
                if error.validator in ("format", "pattern"):
                    yield tuple(error.absolute_path), error.schema

        draft = validators.validator_for(self.wanted, Draft202012Validator)
        finder = validators.extend(draft, {"format": fail_dates, "pattern": fail_dates})  # type: ignore[no-untyped-call]
        schema = {key: value for key, value in self.wanted.items() if key != "$schema"}
        return dict(dates(finder(schema, registry=Registry()).iter_errors(answer)))

    def _convert(self, printed: str, node: Json) -> str:
        if not printed.strip():
            raise UnclearValueError("not found")
        if node.get("format") == "time":
            return read_time(printed)
        if node.get("format") == "date-time":
            return read_date_time(printed, self.date_order)
        layouts = _layouts(node.get("pattern"))
        if len(layouts) > 1 and self.date_order not in layouts:
            if re.search(node["pattern"], printed):
                return printed
            raise UnclearValueError(
                "the pattern may have the day or month first; give --date-order"
            )
        layout = layouts.get(self.date_order or "") or next(iter(layouts.values()), "%Y-%m-%d")
        read = read_date_time if "%H" in layout else read_date
        return datetime.fromisoformat(read(printed, self.date_order)).strftime(layout)


def date_nodes(schema: object) -> Iterator[Json]:
    """Yields the subschemas that force the format of a date or a time."""
    if isinstance(schema, list):
        for item in schema:
            yield from date_nodes(item)
    elif isinstance(schema, dict):
        if _is_date(schema):
            yield schema
        for keyword, value in schema.items():
            if keyword in NAMING_KEYWORDS and isinstance(value, dict):
                yield from date_nodes(list(value.values()))
            elif keyword not in DATA_KEYWORDS:
                yield from date_nodes(value)


def _is_date(node: Json) -> bool:
    if "const" in node or "enum" in node:
        return False
    return node.get("format") in FORMATS or bool(_layouts(node.get("pattern")))


def _layouts(pattern: object) -> dict[str, str]:
    """Returns, by date order, a layout that the pattern takes. One that takes the year at either
    end forces nothing, and one that takes letters for the month is no date's: they have none.
    """
    try:
        takes = re.compile(pattern).search if isinstance(pattern, str) else None
    except re.error:
        return {}
    if takes is None:
        return {}
    found = {
        order: layout
        for order, layouts in LAYOUTS.items()
        for layout in reversed(layouts)
        for sample in SAMPLES
        if takes(sample.strftime(layout)) and not takes(sample.strftime(layout.replace("%m", "XX")))
    }
    return {} if "YMD" in found and len(found) > 1 else found
