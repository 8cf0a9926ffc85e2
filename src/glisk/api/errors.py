"""The HTTP status and the message that a client gets for each error."""

import logging

from glisk.errors import (
    BusyError,
    GliskError,
    InputError,
    InvalidAnswerError,
    LimitError,
    ResourceError,
)

log = logging.getLogger(__name__)


class UnknownModelError(InputError):
    """The request names a model that is not the one served."""


class NotFoundError(InputError):
    """The request names something that the server does not keep."""


class SlowClientError(InputError):
    """The request does not arrive in time."""


class ShutdownError(GliskError):
    """The server has stopped waiting for the request."""


STATUSES = {  # The first matching class decides.
    SlowClientError: 408,
    ShutdownError: 503,
    UnknownModelError: 404,
    NotFoundError: 404,
    InvalidAnswerError: 422,
    ResourceError: 500,
    LimitError: 413,
    InputError: 400,
    BusyError: 429,
    GliskError: 500,
}


def describe_error(error: Exception) -> tuple[int, str]:
    """Returns the status and the message. An unexpected error is logged, and not shown."""
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    log.error("A request failed", exc_info=error)
    return 500, "internal error; the server's log has the details"
