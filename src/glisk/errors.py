"""The errors that Glisk raises on purpose. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator


class GliskError(Exception):
    """The base class of Glisk's errors."""


class ModelError(GliskError):
    """A model cannot be found, read, understood or fitted into memory."""


class InputError(GliskError, ValueError):
    """A request or an option is wrong, or an input cannot be read."""

    where: str | None = None  # The part of the input that the message begins by naming.

    @property
    def reason(self) -> str:
        """The message without the place that `error_context` put before it."""
        return str(self) if self.where is None else str(self).removeprefix(f"{self.where}: ")


class ContextLengthError(InputError):
    """A prompt does not fit the model's context."""


class TransientError(InputError):
    """The input could not be read, through no fault of its content. A retry may succeed."""


class LimitError(InputError):
    """An input is past one of the stated limits."""


class TransientLimitError(TransientError, LimitError):
    """An input ran out of time or memory, which a busy machine may have caused."""


class BusyError(GliskError):
    """The queue is full. The same request may succeed later."""


class EngineError(GliskError):
    """The engine failed while it served a request, or has stopped."""


class ResourceError(TransientError, EngineError):
    """The machine lacks the disk space or the process with which to read an input."""


class InvalidAnswerError(EngineError):
    """The model's answer breaks a part of its schema that could only be checked afterwards."""


def one_line(error: BaseException) -> str:
    """Returns another library's error as one short line, to be quoted in a message."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees the frames of a handled error and its causes. They may hold a whole upload, and as they
    refer to the future that holds the error, they would wait for the garbage collector.
    """
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        drop_tracebacks(error.__cause__)
        drop_tracebacks(error.__context__)


@contextlib.contextmanager
def error_context(where: str) -> Iterator[None]:
    """Prefixes an `InputError` from the block with the part of the input that it is about."""
    try:
        yield
    except InputError as error:
        raise _named(error, where) from error


def _named(error: InputError, where: str) -> InputError:
    named = type(error)(f"{where}: {error}")
    named.where = where
    return named
