"""Checks of values that users give. Each raises an error that names the value."""

from glisk.errors import InputError, LimitError


def require_whole(name: str, value: object, least: int, most: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        bounds = f"from {least} to {most}" if most < float("inf") else f"of at least {least}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r:.40}")


def require_between(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r:.40}")


def require_shallow(value: object, limit: int, what: str) -> None:
    """Refuses more than `limit` levels of lists and objects. It uses no recursion."""
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, list | tuple | dict)]
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise LimitError(f"{what} is nested deeper than the limit of {limit} levels")
