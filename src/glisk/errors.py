"""The errors that Glisk raises on purpose. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator


class GliskError(Exception):
    """The base of them all."""


class ModelError(GliskError):
    """A model cannot be found, read, understood or fitted into memory."""


class InputError(GliskError, ValueError):
    """A request or an option is wrong. Sending it again will not help."""


class LimitError(InputError):
    """An input is past one of the stated limits."""


class BusyError(GliskError):
    """The queue is full. The same request may succeed later."""


class EngineError(GliskError):
    """The engine failed while it served a request, or has stopped."""


class InvalidAnswerError(EngineError):
    """The model's answer breaks a part of its schema that could only be checked afterwards."""


def one_line(error: BaseException) -> str:
    """Another library's error, fit to be quoted in one of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Says which part of the input an error is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from error
