"""Progress on stderr: a bar or a spinner on a terminal, and for a command's log, a few lines."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

LINE_SECONDS = 10


@contextlib.contextmanager
def progress(
    title: str,
    total: int,
    is_wanted: bool = True,
    *,
    done: int = 0,
    unit: str | None = "",
    logs: bool = False,
) -> Iterator[Callable[..., None]]:
    """Yields a function to call after each item, or with the number of units done.

    `done` were finished before this run. With `unit` None, the count shows as a percentage. With
    `logs`, a line is printed now and then if stderr is no terminal.
    """
    began = time.monotonic()
    printed = began
    count = done

    def status() -> str:
        text = f"{count / max(1, total):.0%}" if unit is None else f"{count} of {total}{unit}"
        if count == done:
            return text
        seconds = (time.monotonic() - began) / (count - done) * max(0, total - count)
        return f"{text}, {timedelta(seconds=round(seconds))} left"

    with contextlib.ExitStack() as stack:
        bar = None
        if is_wanted and _is_terminal():
            from rich.progress import BarColumn

            bar = stack.enter_context(_display(title, BarColumn(), "{task.description}"))
            task = bar.add_task(status(), total=total, completed=done)

        def advance(step: int = 1) -> None:
            nonlocal count, printed
            count += step
            is_due = time.monotonic() - printed >= LINE_SECONDS or (count == done + 1 and not unit)
            if bar:
                bar.update(task, completed=count, description=status())
            elif is_wanted and logs and is_due:
                print(status(), file=sys.stderr)
                printed = time.monotonic()

        yield advance


@contextlib.contextmanager
def spinner(title: str, is_wanted: bool = True) -> Iterator[None]:
    """Shows on a terminal that work of unknown length goes on."""
    if not (is_wanted and _is_terminal()):
        yield
        return
    from rich.progress import SpinnerColumn, TimeElapsedColumn

    with _display(SpinnerColumn(), title, TimeElapsedColumn()) as bar:
        bar.add_task("")
        yield


def _is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


def _display(*columns: "str | ProgressColumn") -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    shares_terminal = bool(sys.stdout and sys.stdout.isatty())
    return Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=shares_terminal
    )
