"""Dataclasses of users' options, which pydantic checks by the types of their fields."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Annotated, Any, TypeAlias, TypeVar, dataclass_transform

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, Strict, ValidationError
from pydantic.dataclasses import dataclass

from glisk.errors import InputError

T = TypeVar("T")

CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)


def builtin(value: Any) -> Any:
    """Returns a NumPy or torch value, a set, a range or a path as a number, a list or a string."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Set | range):
        return list(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _builtin_values(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _builtin_values(item) for key, item in value.items()}
    return builtin(value)


Int: TypeAlias = Annotated[int, Strict(), BeforeValidator(builtin)]
Float: TypeAlias = Annotated[float, Strict(), BeforeValidator(builtin)]
PositiveInt: TypeAlias = Annotated[Int, Field(ge=1)]
NonNegativeInt: TypeAlias = Annotated[Int, Field(ge=0)]
Seed: TypeAlias = Annotated[Int, Field(ge=-(2**63), lt=2**64)]
PathText: TypeAlias = Annotated[str, BeforeValidator(builtin)]
ItemList: TypeAlias = Annotated[Sequence[T], BeforeValidator(builtin)]
Kwargs: TypeAlias = Annotated[Mapping[str, Any], AfterValidator(_builtin_values)]


def one_of(choices: Collection[str]) -> AfterValidator:
    """Returns a validator that takes only these names."""

    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {name!r:.40}")
        return name

    return AfterValidator(check)


def _checked(cls: type[T], *, frozen: bool) -> type[T]:
    checked = dataclass(cls, config=CONFIG, frozen=frozen, kw_only=True, unsafe_hash=True)
    validate = checked.__init__

    @functools.wraps(validate)
    def initialise(self: Any, **options: Any) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        try:
            validate(self, **given)
        except ValidationError as error:
            raise InputError(_describe(error)) from None

    checked.__init__ = initialise  # type: ignore[method-assign]
    return checked  # type: ignore[return-value]


@dataclass_transform(kw_only_default=True, frozen_default=True)
def frozen_options(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass. None stands for a default, and a wrong value is an InputError."""
    return _checked(cls, frozen=True)


@dataclass_transform(kw_only_default=True)
def mutable_options(cls: type[T]) -> type[T]:
    """Makes a dataclass like `frozen_options`, whose fields can be assigned to."""
    return _checked(cls, frozen=False)


def field_path(location: Sequence[int | str]) -> str:
    """Returns the dotted name of the field that one of pydantic's errors is about."""
    # A union's branches show up as steps like "list[str]" and "str".
    steps = [step for step in map(str, location) if "[" not in step and step not in ("str", "int")]
    return ".".join(steps)[:100]


def _describe(error: ValidationError) -> str:
    """Returns one line about the first error, which names its field."""
    first = error.errors(include_url=False)[0]
    field = field_path(first["loc"])
    if first["type"] == "unexpected_keyword_argument":
        return f"there is no option {field}"
    if first["type"] == "value_error":
        cause = first["ctx"]["error"]
        return str(cause) if isinstance(cause, InputError) else f"{field} {cause}"
    if first["type"] in ("dict_type", "mapping_type"):
        return f"{field} must be a mapping, not {first['input']!r:.40}"
    if first["msg"].startswith("Input should"):
        demand = first["msg"].removeprefix("Input should")
        return f"{field} must{demand}, not {first['input']!r:.40}"
    return f"{field}: {first['msg']}"
