"""glisk transcribe"""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from glisk.cli.arguments import settings_of
from glisk.cli.common import printable
from glisk.cli.stdin import STDIN, saved_if_named
from glisk.config.defaults import SPEECH_MODEL
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.media import Media
from glisk.inputs.parts import URL_SCHEMES
from glisk.media import files
from glisk.media.blob import Blob
from glisk.runtime.runtime import Runtime
from glisk.tasks.output.files import (
    OutputRefusedError,
    is_folder,
    make_folder,
    output_lock,
    require_not_input,
)
from glisk.tasks.output.guard import GuardedOutput, local_paths
from glisk.tasks.speech.formats import WRITERS, clock, opening_of, writer
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.progress import progress

SOME_FAILED = 3  # The exit status if the other files were written.


def run(arguments: argparse.Namespace) -> int:
    names = arguments.files
    output = arguments.output
    to_folder = bool(output) and (is_folder(output) or len(names) > 1)
    format = _format(arguments.to, None if to_folder else output)
    paths = _paths(names, output, format, to_folder)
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
    with saved_if_named(names, settings.limits.fetch_bytes) as stdin, contextlib.ExitStack() as end:
        job = TranscribeJob(settings, options, format, stdin, end)
        if len(names) == 1:
            job.require_media(names[0])
        for name, path in zip(names, paths, strict=True):
            try:
                with _opened(path, format, arguments.overwrite) as guarded:
                    failures += not job.transcribe(name, guarded)
            except OutputRefusedError as error:
                if not to_folder:
                    raise
                print(f"glisk: {error}", file=sys.stderr)
                refusals += 1
    return 1 if failures == len(names) else SOME_FAILED if failures or refusals else 0


def _format(chosen: str | None, file: str | None) -> str:
    suffix = Path(file or "").suffix.removeprefix(".").lower()
    if chosen and suffix in WRITERS and suffix != chosen:
        raise InputError(f"--to {chosen} does not go with the name {file}")
    format = chosen or suffix or "txt"
    writer(format)
    return format


def _title(name: str) -> str:
    return "stdin" if name == STDIN else name


def _paths(
    names: Sequence[str], output: str | None, format: str, to_folder: bool
) -> Sequence[Path | None]:
    """Returns where each transcript goes. None is stdout."""
    if output is None:
        if len(names) > 1 and format in ("srt", "vtt"):
            raise InputError("subtitles of several files need --output, with a folder")
        return [None] * len(names)
    path = Path(output).expanduser()
    if to_folder and not is_folder(output) and (path.suffix[1:] in WRITERS or path.exists()):
        raise InputError(f"--output must be a folder for several files, not {output}")
    stems = [Path(_title(name)).stem for name in names]
    paths = [path / f"{stem}.{format}" for stem in stems] if to_folder else [path]
    if len(set(paths)) < len(paths):
        twice = max(paths, key=paths.count)
        raise InputError(f"two files have one name, and would both be written to {twice}")
    require_not_input(paths, local_paths(names))
    return paths


@contextlib.contextmanager
def _opened(path: Path | None, format: str, overwrite: bool) -> Iterator[GuardedOutput | None]:
    """Yields the output, locked and checked, or None for stdout."""
    if path is None:
        yield None
        return
    make_folder(path.parent)
    with output_lock(path):
        output = GuardedOutput(path, overwrite)
        output.check(opening_of(Transcript(0), format))
        yield output


class TranscribeJob:
    """Transcribes files one by one. The model is loaded for the first, and closed by `end`."""

    def __init__(
        self,
        settings: Settings,
        options: SpeechOptions,
        format: str,
        stdin: Path | None,
        end: contextlib.ExitStack,
    ) -> None:
        self._settings = settings
        self._options = options
        self._format = format
        self._stdin = stdin
        self._end = end
        self._model: tuple[Runtime, Transcriber] | None = None

    def require_media(self, name: str) -> None:
        """Refuses an unreadable file without loading the model."""
        if not name.lower().startswith(URL_SCHEMES):
            with error_context(_title(name)):
                files.kind_of(Blob(self._stdin or Path(name)))

    def transcribe(self, name: str, output: GuardedOutput | None) -> bool:
        """Writes one file's transcript. Returns False, having said why, if it cannot be read."""
        runtime, transcriber = self._loaded()
        try:
            if self._stdin and name == STDIN:
                media = Media(_title(name), Blob(self._stdin), "audio")
            else:
                media = runtime.input_processor.parser(trusted=True).local(name, name, "audio")
            transcript = self._transcript(transcriber, media, output)
        except OutputRefusedError:
            raise
        except InputError as error:
            print(f"glisk: {error}", file=sys.stderr)
            return False
        if output:
            with output.writing() as file:
                file.write(transcript.to(self._format).encode())
        else:
            print(printable(transcript.to(self._format)), end="", flush=True)
        print(f"{output.path if output else _title(name)}: {_summary(transcript)}", file=sys.stderr)
        return True

    def _loaded(self) -> tuple[Runtime, Transcriber]:
        if self._model is None:
            runtime = self._end.enter_context(contextlib.closing(Runtime(self._settings)))
            transcriber = Transcriber(runtime)
            transcriber.check(self._options)
            self._model = runtime, transcriber
        return self._model

    def _transcript(
        self, transcriber: Transcriber, media: Media, output: GuardedOutput | None
    ) -> Transcript:
        """Transcribes a recording, and stops as soon as the output proves to be the user's."""
        audio = transcriber.open(media)
        transcript = Transcript(audio.seconds)
        done = 0
        with (
            progress("Transcribing", math.ceil(audio.seconds), unit=" s", logs=True) as advance,
            contextlib.closing(transcriber.stream(audio, self._options)) as windows,
        ):
            for window in windows:
                window.add_to(transcript)
                if output and output.needs_comparing:
                    output.compare(opening_of(transcript, self._format).encode())
                advance(int(window.seconds) - done)
                done = int(window.seconds)
        return transcript


def _summary(transcript: Transcript) -> str:
    length = clock(transcript.duration).partition(".")[0]
    if not transcript.segments:
        return f"{length}, no speech"
    return ", ".join(filter(None, [length, transcript.language]))
