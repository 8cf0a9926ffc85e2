"""`glisk ask`, which answers one question about some files."""

import argparse
import contextlib
from pathlib import Path

from glisk.cli import common, stdin
from glisk.cli.arguments import settings_of
from glisk.config.defaults import STDIN
from glisk.errors import InputError, error_context
from glisk.media import text
from glisk.media.blob import Blob


def run(arguments: argparse.Namespace) -> None:
    question = arguments.question
    if len(question) < 250 and Path(question).suffix and Path(question).is_file():
        raise InputError(f"{question} is a file; put a question after the files")
    settings = settings_of(arguments)
    keys = common.part_keys(arguments)
    params = common.sampling_params(arguments)
    is_implied = not arguments.files and question != STDIN and stdin.is_piped()
    names = [STDIN] if is_implied else arguments.files
    with stdin.saved_if_named([*names, question], settings.limits.fetch_bytes) as piped:
        parts: list[common.Part] = []
        for name in names:
            if not (piped and name == STDIN):
                parts.append(common.file_part(name, keys, arguments.encoding))
            elif piped.stat().st_size or not is_implied:  # Many programs leave an empty pipe open.
                parts.append(common.piped_part(piped, keys, arguments.encoding))
        if piped and question == STDIN:
            with error_context("stdin"):
                question = text.read_text("stdin", Blob(piped), arguments.encoding).strip()
        with contextlib.ExitStack() as stack:
            assistant = common.Assistant(arguments, settings, stack)
            assistant.answer([common.user_message(parts, question, assistant)], params)
