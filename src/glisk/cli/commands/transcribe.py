"""`glisk transcribe`, which turns speech into text or subtitles."""

import argparse
import contextlib
import sys

from glisk.cli.arguments import settings_of
from glisk.cli.ray_flags import cluster_of
from glisk.cli.stdin import relayed, saved_if_named
from glisk.config.defaults import AUTO_SPEECH, SOME_FAILED, STDIN
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.tasks.output.files import OutputRefusedError, is_folder
from glisk.tasks.speech import live
from glisk.tasks.speech.job import Form, TranscribeJob, output_format, output_paths
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.subtitles import CueLimits
from glisk.tasks.speech.transcriber import Transcriber
from glisk.utils.terminal import printable


def run(arguments: argparse.Namespace) -> int:
    names = arguments.files
    output = arguments.output
    to_folder = bool(output) and (is_folder(output) or len(names) > 1)
    format = output_format(arguments.to, None if to_folder else output)
    if arguments.word_times and format != "json":
        raise InputError("only json has room for --word-times")
    settings = settings_of(arguments, model=AUTO_SPEECH)
    options = SpeechOptions(
        language=arguments.language,
        prompt=arguments.prompt,
        translate=arguments.translate,
        timestamps="word" if arguments.word_times else "segment",
        temperature=arguments.temperature,
        track=arguments.track,
        may_swap=settings.model == AUTO_SPEECH,
    )
    cluster = cluster_of(arguments)
    if arguments.live:
        if len(names) > 1 or output or format not in ("txt", "json"):
            raise InputError("--live takes one source, and prints txt or json to stdout")
        if cluster:
            raise InputError("--live runs on this machine, and not on Ray")
        return _listen(names[0], settings, options, format)
    paths = output_paths(names, output, format, to_folder)
    form = Form(
        format, CueLimits(arguments.max_line_width, arguments.max_line_count), arguments.overwrite
    )
    failures = 0
    is_whole = True
    with (
        saved_if_named(names, settings.limits.fetch_bytes) as stdin,
        contextlib.closing(TranscribeJob(settings, options, form, stdin, cluster)) as job,
    ):
        if len(names) == 1:
            job.require_media(names[0])
        with contextlib.closing(job.run(names, paths)) as outcomes:
            for outcome in outcomes:
                is_refusal = isinstance(outcome.error, OutputRefusedError)
                if outcome.error and is_refusal and not to_folder:
                    raise outcome.error
                print(printable(outcome.text), end="", flush=True)
                print(*outcome.notes, sep="\n", file=sys.stderr)
                failures += bool(outcome.error) and not is_refusal
                is_whole &= outcome.is_whole
    return 1 if failures == len(names) else 0 if is_whole else SOME_FAILED


def _listen(name: str, settings: Settings, options: SpeechOptions, format: str) -> int:
    is_whole = True
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(relayed()) if name == STDIN else live.source_of(name)
        transcriber = stack.enter_context(contextlib.closing(Transcriber.load(settings, options)))
        transcripts = live.transcripts(transcriber, source, options)
        for transcript in stack.enter_context(contextlib.closing(transcripts)):
            print(printable(transcript.to(format)), end="", flush=True)
            is_whole &= not transcript.gaps
    return 0 if is_whole else SOME_FAILED
