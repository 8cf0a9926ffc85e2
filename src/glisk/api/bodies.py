"""Parses a request's JSON or form into a pydantic model. An unknown field is refused by name."""

import functools
import io
import itertools
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema
from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from glisk.api.catalog import Catalog
from glisk.api.dialect import Charge, Endpoint, HttpRequest, ServedModel, Work, to_json
from glisk.config.checks import require_max_depth
from glisk.config.options import field_path
from glisk.errors import InputError, one_line
from glisk.loading.description import Job
from glisk.media.limits import require_at_most
from glisk.utils import json_text
from glisk.utils.types import Json

log = logging.getLogger(__name__)

FREE_VALUES = 10_000  # Of JSON. A body with more is charged for what they take once parsed.
MAX_ALIASES = 16  # Of all the fields of one body.
# These are read again for each prompt and each file of a request.
REPEATED_FIELDS = ("cache_salt", "mm_processor_kwargs", "media_io_kwargs")
MAX_REPEATED_CHARACTERS = 1 << 16

FORM_TYPE = "multipart/form-data"
FORM_MODEL = re.compile(
    rb'; name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,1024})\r\n'
)
MAX_FORM_FIELDS = 256
MAX_FIELD_BYTES = 1 << 20


def _stop_at_first_errors(schema: object) -> None:
    """Makes a core schema's lists and objects fail fast. An error for each wrong entry would take
    two hundred times the memory of the body.
    """
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    if isinstance(schema, dict | list | tuple):
        entries = schema.items() if isinstance(schema, dict) else enumerate(schema)
        for key, entry in entries:
            if key != "default":
                _stop_at_first_errors(entry)


class StrictModel(BaseModel):
    """A JSON object that refuses unknown fields. A null field counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored_fields: ClassVar[Collection[str]] = ()  # Fields that never change a result.
    # Fields that are not supported, and the value at which they do nothing.
    neutral_values: ClassVar[Mapping[str, object]] = {}
    replacements: ClassVar[Mapping[str, str]] = {}  # What to use for one that is refused.
    ignores_unknown: ClassVar[bool] = (
        False  # If its API's own server does. The two above still hold.
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = ((key, value) for key, value in data.items() if not cls._is_ignored(key, value))
        # Among more fields than this, one is unknown. Each further one would get an error too.
        return dict(itertools.islice(given, len(cls.model_fields) + MAX_ALIASES))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_errors(schema)
        return schema

    @classmethod
    def _is_ignored(cls, key: str, value: object) -> bool:
        if value is None:
            return True
        if key in cls.model_fields:
            return False
        if key in cls.neutral_values:
            return cls.neutral_values[key] == value
        is_ignored = key in cls.ignored_fields or (
            cls.ignores_unknown and key not in cls.replacements
        )
        if is_ignored:
            log_once(f"The field {key!r:.60} has no effect in Glisk.")
        return is_ignored


@functools.lru_cache(1024)
def log_once(message: str) -> None:
    log.info("%s", message)


class Body(StrictModel):
    """A request's whole body, in JSON."""

    model: str | None = None

    job: ClassVar[Job] = Job.CHAT  # Whose model it gets if it names none.
    downloads: ClassVar[bool] = False  # Whether it asks for its model to be downloaded.

    @classmethod
    def read_fields(cls, http: HttpRequest) -> object:
        """Returns the fields that are to be validated, and frees the raw body."""
        data = json_text.parse(http.body, "the body")
        http.body.clear()
        require_max_depth(data, json_text.MAX_DEPTH, "the body")
        for name in REPEATED_FIELDS if isinstance(data, dict) else ():
            length = len(to_json(data.get(name)))
            require_at_most(length, MAX_REPEATED_CHARACTERS, f"characters in {name}")
        return data


class FormBody(Body):
    """A multipart form that uploads a file. If it has a `filename`, that is the upload's."""

    repeated_fields: ClassVar[Collection[str]] = ()  # Lists, each entry of which is a part.

    @classmethod
    def read_fields(cls, http: HttpRequest) -> Json:
        return read_form(http, cls.repeated_fields, "filename" in cls.model_fields)


Parsed = TypeVar("Parsed", bound=Body)


def body_type(endpoint: Endpoint) -> type[Body] | None:
    """Returns the annotation of an endpoint's parameter `body`, if it has one."""
    return endpoint.__annotations__.get("body")


def is_about_models(endpoint: Endpoint) -> bool:
    return "catalog" in endpoint.__annotations__


def call_endpoint(endpoint: Endpoint, model: ServedModel, http: HttpRequest) -> Work | Json:
    """Calls an endpoint. One that takes a `body` gets it parsed, with the model that it names."""
    if is_about_models(endpoint):
        return call_catalog_endpoint(endpoint, model.catalog, http)
    if (kind := body_type(endpoint)) is None:
        return endpoint(model, http)
    body = validate_body(kind, kind.read_fields(http))
    return endpoint(model.named(body.model), body)


def call_catalog_endpoint(endpoint: Endpoint, catalog: Catalog, http: HttpRequest) -> Work | Json:
    kind = body_type(endpoint)
    return endpoint(catalog, validate_body(kind, kind.read_fields(http)) if kind else http)


def parsed_bytes(http: HttpRequest) -> int:
    """Returns about what a large body's values will take. Lists and objects within its strings
    count too, since the arguments of tool calls are parsed in turn.
    """
    body = http.body
    count = 0 if is_form(http) else json_text.count_values(body, FREE_VALUES)
    if not count or count > json_text.MAX_VALUES:  # It will be refused unparsed.
        return 0
    count = max(count, body.count(b"[") + body.count(b"{"))
    return max(0, count - FREE_VALUES) * json_text.VALUE_BYTES


def routing_fields(http: HttpRequest, charge: Charge) -> Json:
    """Returns a body's fields, unchecked, or of a form only its model. It leaves the body whole."""
    if is_form(http):
        named = FORM_MODEL.search(http.body)
        return {"model": named[1].decode(errors="replace")} if named else {}
    charge(parsed_bytes(http))
    fields = json_text.parse(http.body, "the body")
    return fields if isinstance(fields, dict) else {}


def validate_body(kind: type[Parsed], data: object) -> Parsed:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        field = field_path(first["loc"]) or "the body"
        if first["type"] == "extra_forbidden":
            advice = f"; use {kind.replacements[field]}" if field in kind.replacements else ""
            raise InputError(f"the field {field} is not supported{advice}") from None
        raise InputError(f"{field}: {first['msg']}") from None


def is_form(http: HttpRequest) -> bool:
    """Returns whether the body is a form. That begins with a boundary, as no JSON does."""
    return http.body.startswith(b"--")


def read_form(http: HttpRequest, repeated: Collection[str], keeps_filename: bool) -> dict[str, Any]:
    """Returns a form's fields, and frees the body. Files are bytes, and `name[]` is a list."""
    kind, options = parse_options_header(http.header("content-type"))
    if kind.decode("latin-1").lower() != FORM_TYPE:
        raise InputError(f"the body must be {FORM_TYPE}, with an upload")
    form: dict[str, Any] = {}
    ended = []
    parts = itertools.count(1)

    def add(part: Field | File, value: str | bytes) -> None:
        require_at_most(next(parts), MAX_FORM_FIELDS, "fields in the form")
        name = (part.field_name or b"").decode()
        if name.endswith("[]") or name in repeated:
            form.setdefault(name.removesuffix("[]"), []).append(value)
        elif name in form:
            raise InputError(f"the field {name:.100} is given twice")
        else:
            form[name] = value

    def add_file(file: File) -> None:
        assert isinstance(file.file_object, io.BytesIO)
        add(file, file.file_object.getvalue())
        if keeps_filename and file.file_name:
            form["filename"] = file.file_name.decode(errors="replace")

    try:
        parser = FormParser(
            FORM_TYPE,
            on_field=lambda field: add(field, (field.value or b"").decode()),
            on_file=add_file,
            on_end=lambda: ended.append(True),
            boundary=options.get(b"boundary"),
            config={
                "MAX_FIELD_SIZE": MAX_FIELD_BYTES,
                "MAX_MEMORY_FILE_SIZE": len(http.body),
            },
        )
        parser.write(cast(bytes, http.body))
    except (FormParserError, UnicodeDecodeError, AttributeError) as error:
        raise InputError(f"the form cannot be read: {one_line(error)}") from error
    http.body.clear()
    if not ended:
        raise InputError("the form is cut off: it has no closing boundary")
    return form
