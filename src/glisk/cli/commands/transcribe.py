"""`glisk transcribe`, which turns speech into text or subtitles."""

import argparse
import contextlib
import sys

from glisk.cli.arguments import settings_of
from glisk.cli.stdin import saved_if_named
from glisk.config.defaults import SOME_FAILED, SPEECH_MODEL
from glisk.errors import InputError
from glisk.tasks.output.files import OutputRefusedError, is_folder
from glisk.tasks.speech.job import TranscribeJob, output_format, output_paths
from glisk.tasks.speech.recogniser import SpeechOptions


def run(arguments: argparse.Namespace) -> int:
    names = arguments.files
    output = arguments.output
    to_folder = bool(output) and (is_folder(output) or len(names) > 1)
    format = output_format(arguments.to, None if to_folder else output)
    paths = output_paths(names, output, format, to_folder)
    if arguments.word_times and format != "json":
        raise InputError("only json has room for --word-times")
    options = SpeechOptions(
        language=arguments.language,
        prompt=arguments.prompt,
        translate=arguments.translate,
        timestamps="word" if arguments.word_times else "segment",
        temperature=arguments.temperature,
    )
    settings = settings_of(arguments, model=SPEECH_MODEL)
    failures = 0
    refusals = 0
    with (
        saved_if_named(names, settings.limits.fetch_bytes) as stdin,
        contextlib.closing(TranscribeJob(settings, options, format, stdin)) as job,
    ):
        if len(names) == 1:
            job.require_media(names[0])
        for name, path in zip(names, paths, strict=True):
            try:
                failures += not job.run(name, path, arguments.overwrite)
            except OutputRefusedError as error:
                if not to_folder:
                    raise
                print(f"glisk: {error}", file=sys.stderr)
                refusals += 1
    return 1 if failures == len(names) else SOME_FAILED if failures or refusals else 0
