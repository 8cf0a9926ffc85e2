"""`glisk watch`, which asks about a stream whenever its scene changes."""

import argparse
import contextlib
import json
import logging
from pathlib import Path
from typing import Any

from glisk.cli import common
from glisk.cli.arguments import settings_of
from glisk.config.defaults import DEFAULT_MODEL, STILLS_MODEL
from glisk.library.arguments import WATCH_SETTINGS, watch_settings
from glisk.library.llm import LLM
from glisk.runtime.runtime import Runtime
from glisk.tasks.watch.observation import Observation
from glisk.tasks.watch.sources import WatchSource


def run(arguments: argparse.Namespace) -> None:
    source: str | int = arguments.source
    if arguments.source.isdecimal() and not Path(arguments.source).exists():
        source = int(source)
    given = {name: getattr(arguments, name, None) for name in WATCH_SETTINGS}
    if arguments.field:
        given["fields"] = [
            *(arguments.fields.split(",") if arguments.fields else ()),
            *arguments.field,
        ]
    options: Any = {name: value for name, value in given.items() if value is not None}
    params = common.sampling_params(arguments)
    settings = settings_of(arguments, model=DEFAULT_MODEL if arguments.window else STILLS_MODEL)
    # A mistake shows before the model loads.
    WatchSource(source, watch_settings(arguments.prompt, options), settings.limits)
    if arguments.quiet:
        logging.getLogger("glisk.tasks.watch").setLevel(logging.WARNING)
    # Only a window's frames are ever seen again, and rarely after the same prefix.
    lean = settings.for_single_pass(None) if arguments.window else settings.for_single_pass()
    is_shared = arguments.window and given["fields"]  # Each question would read every frame.
    with (
        LLM._for_command(Runtime(settings if is_shared else lean)) as llm,
        contextlib.closing(llm.watch(source, arguments.prompt, params, **options)) as watch,
    ):
        for observation in watch:
            print(json.dumps(_line(observation)) + "\n", end="", flush=True)


def _line(observation: Observation) -> dict[str, Any]:
    notes = {
        "clock": observation.clock and observation.clock.isoformat(timespec="seconds"),
        "skipped": observation.skipped,
        "truncated": observation.truncated,
        "flags": observation.flags,
    }
    line = {"time": observation.time, "answer": observation.answer}
    return line | {name: note for name, note in notes.items() if note}
