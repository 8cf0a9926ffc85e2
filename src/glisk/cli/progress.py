"""Progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

LINE_SECONDS = 10


@contextlib.contextmanager
def progress(done: int, total: int, unit: str = "") -> Iterator[Callable[..., None]]:
    """Yields a function to call after each row or page, or with the number of units done."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    began = time.monotonic()
    printed = began
    count = done
    terminal = sys.stderr.isatty()
    bar = Progress(
        BarColumn(),
        "{task.description}",
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(f"{done} of {total}{unit}", total=total, completed=done)

    def advance(step: int = 1) -> None:
        nonlocal count, printed
        count += step
        now = time.monotonic()
        left = timedelta(
            seconds=round((now - began) / max(1, count - done) * max(0, total - count))
        )
        text = f"{count} of {total}{unit}, {left} left"
        if terminal:
            bar.update(task, completed=count, description=text)
        elif now - printed >= LINE_SECONDS or (count == done + 1 and not unit):
            print(text, file=sys.stderr)
            printed = now

    with bar if terminal else contextlib.nullcontext():
        yield advance
