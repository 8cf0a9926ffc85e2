"""Reads a multipart/form-data body."""

import io
import itertools
from typing import Any, cast

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from glisk.api.dialect import HttpRequest
from glisk.errors import InputError, one_line
from glisk.media.limits import require_at_most

CONTENT_TYPE = "multipart/form-data"
MAX_FORM_FIELDS = 256
MAX_FIELD_BYTES = 1 << 20


def is_form(http: HttpRequest) -> bool:
    """Returns whether the body is a form. That begins with a boundary, as no JSON does."""
    return http.body.startswith(b"--")


def read_form(http: HttpRequest) -> dict[str, Any]:
    """Returns a form's fields, and frees the body. Files are bytes, and `name[]` is a list."""
    kind, options = parse_options_header(http.header("content-type"))
    if kind.decode("latin-1").lower() != CONTENT_TYPE:
        raise InputError(f"the body must be {CONTENT_TYPE}, with the recording as its file")
    form: dict[str, Any] = {}
    ended = []
    parts = itertools.count(1)

    def add(part: Field | File, value: str | bytes) -> None:
        require_at_most(next(parts), MAX_FORM_FIELDS, "fields in the form")
        name = (part.field_name or b"").decode()
        if name.endswith("[]"):
            form.setdefault(name.removesuffix("[]"), []).append(value)
        elif name in form:
            raise InputError(f"the field {name:.100} is given twice")
        else:
            form[name] = value

    def add_file(file: File) -> None:
        assert isinstance(file.file_object, io.BytesIO)
        add(file, file.file_object.getvalue())

    try:
        parser = FormParser(
            CONTENT_TYPE,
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
