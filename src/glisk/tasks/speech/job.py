"""One run of `glisk transcribe`: where each transcript goes, and the work on each file."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from glisk.config.defaults import STDIN
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.media import Media
from glisk.inputs.parts import URL_SCHEMES
from glisk.media import files
from glisk.media.blob import Blob
from glisk.runtime.runtime import Runtime
from glisk.tasks.output import files as output_files
from glisk.tasks.output.files import OutputRefusedError, is_folder, require_not_input
from glisk.tasks.output.guard import GuardedOutput, local_paths
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import WRITERS, Transcript, clock, opening_of, writer
from glisk.utils.progress import progress
from glisk.utils.terminal import printable


def output_format(chosen: str | None, file: str | None) -> str:
    """Returns the format that --to or else the output's suffix names."""
    suffix = Path(file or "").suffix.removeprefix(".").lower()
    if chosen and suffix in WRITERS and suffix != chosen:
        raise InputError(f"--to {chosen} does not go with the name {file}")
    format = chosen or suffix or "txt"
    writer(format)
    return format


def _title(name: str) -> str:
    return "stdin" if name == STDIN else name


def output_paths(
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


class TranscribeJob:
    """Transcribes files one by one. It loads the model for the first. `stdin` stands for "-"."""

    def __init__(
        self, settings: Settings, options: SpeechOptions, format: str, stdin: Path | None
    ) -> None:
        self._settings = settings
        self._options = options
        self._format = format
        self._stdin = stdin
        self._model: tuple[Runtime, Transcriber] | None = None

    def close(self) -> None:
        if self._model:
            self._model[0].close()

    def require_media(self, name: str) -> None:
        """Refuses an unreadable file without loading the model."""
        if not name.lower().startswith(URL_SCHEMES):
            with error_context(_title(name)):
                files.kind_of(Blob(self._stdin or Path(name)))

    def run(self, name: str, path: Path | None, overwrite: bool) -> bool:
        """Writes one file's transcript. Returns False, having said why, if it cannot be read."""
        if path is None:
            return self._write(name, None)
        output_files.make_folder(path.parent)
        with output_files.output_lock(path):
            output = GuardedOutput(path, overwrite)
            output.check(opening_of(Transcript(0), self._format))
            return self._write(name, output)

    def _write(self, name: str, output: GuardedOutput | None) -> bool:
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
            runtime = Runtime(self._settings)
            transcriber = Transcriber(runtime)
            self._model = runtime, transcriber
            transcriber.check(self._options)
        return self._model

    def _transcript(
        self, transcriber: Transcriber, media: Media, output: GuardedOutput | None
    ) -> Transcript:
        """Transcribes a recording, and stops as soon as the output proves to be the user's."""

        def compare(transcript: Transcript) -> None:
            if output and output.needs_comparing:
                output.compare(opening_of(transcript, self._format).encode())

        audio = transcriber.open(media)
        with progress("Transcribing", math.ceil(audio.seconds), unit=" s", logs=True) as advance:
            return transcriber.transcribe(audio, self._options, advance=advance, check=compare)


def _summary(transcript: Transcript) -> str:
    length = clock(transcript.duration).partition(".")[0]
    if not transcript.segments:
        return f"{length}, no speech"
    return ", ".join(filter(None, [length, transcript.language]))
