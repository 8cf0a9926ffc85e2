"""One run of `glisk transcribe`: where each transcript goes, and the work on each file."""

import contextlib
import math
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from glisk.config.defaults import STDIN
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.media import Media
from glisk.inputs.messages import MessageParser
from glisk.inputs.parts import URL_SCHEMES
from glisk.media import files
from glisk.media.audio import Audio
from glisk.media.blob import Blob
from glisk.tasks.output import files as output_files
from glisk.tasks.output.files import OutputRefusedError, is_folder, require_not_input
from glisk.tasks.output.guard import GuardedOutput, local_paths
from glisk.tasks.replicas import Cluster
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import clock
from glisk.tasks.speech.subtitles import CueLimits
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import WRITERS, Transcript, opening_of, writer
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, interrupt_scope, result_of
from glisk.utils.progress import progress

FILES_IN_FLIGHT, FILES_ON_REPLICAS = 8, 64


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


class Form(NamedTuple):
    """How transcripts are written."""

    format: str
    cues: CueLimits
    overwrite: bool

    def of(self, transcript: Transcript) -> str:
        return writer(self.format)(transcript, self.cues)


class Outcome(NamedTuple):
    """What came of one file."""

    notes: list[str]  # For stderr.
    text: str = ""  # For stdout.
    is_whole: bool = False
    error: InputError | None = None


class TranscribeJob:
    """Transcribes several files at a time. It loads the model for the first. `stdin` is "-"."""

    def __init__(
        self,
        settings: Settings,
        options: SpeechOptions,
        form: Form,
        stdin: Path | None,
        cluster: Cluster | None,
    ) -> None:
        self._cluster = cluster
        self._in_flight = FILES_ON_REPLICAS if cluster else FILES_IN_FLIGHT
        self._settings = settings
        self._options = options
        self._form = form
        self._stdin = stdin
        self._transcriber: Transcriber | None = None
        self._decoding = threading.Lock()  # It is quick, and each further decoder is a process.

    def close(self) -> None:
        if self._transcriber:
            self._transcriber.close()

    def require_media(self, name: str) -> None:
        """Refuses an unreadable file without loading the model."""
        if not name.lower().startswith(URL_SCHEMES):
            with error_context(_title(name)):
                files.kind_of(Blob(self._stdin or Path(name)))

    def run(
        self, names: Sequence[str], paths: Sequence[Path | None]
    ) -> Generator[Outcome, None, None]:
        """Writes the transcripts, and yields their outcomes in order."""
        is_alone = len(names) == 1
        with (
            ThreadPoolExecutor(self._in_flight, "glisk-file") as pool,
            interrupt_scope() as interrupt,
            progress("Transcribing", len(names), not is_alone, unit=" files") as advance,
        ):
            begun = (
                self._begin(pool, name, path, is_alone, interrupt)
                for name, path in zip(names, paths, strict=True)
            )
            for future in in_order(begun, self._in_flight):
                yield result_of(future, interrupt)
                advance()

    def _begin(
        self,
        pool: ThreadPoolExecutor,
        name: str,
        path: Path | None,
        shows_bar: bool,
        interrupt: Interrupt,
    ) -> Future[Outcome]:
        with contextlib.ExitStack() as held:
            try:
                output = self._guarded(path, held) if path else None
            except OutputRefusedError as error:
                return pool.submit(_failure, error)
            self._transcriber = self._transcriber or Transcriber.load(
                self._settings, self._options, self._cluster
            )
            future = pool.submit(self._outcome, name, output, shows_bar, interrupt)
            lock = held.pop_all()
        future.add_done_callback(lambda _: lock.close())
        return future

    def _guarded(self, path: Path, held: contextlib.ExitStack) -> GuardedOutput:
        output_files.make_folder(path.parent)
        held.enter_context(output_files.output_lock(path))
        output = GuardedOutput(path, self._form.overwrite)
        output.check(opening_of(Transcript(0), self._form.format, self._form.cues))
        return output

    def _outcome(
        self, name: str, output: GuardedOutput | None, shows_bar: bool, interrupt: Interrupt
    ) -> Outcome:
        try:
            audio = self._open(name, interrupt)
            transcript = self._transcript(audio, output, shows_bar, interrupt)
            if output:
                with output.writing() as file:
                    file.write(self._form.of(transcript).encode())
        except InputError as error:
            return _failure(error)
        title = _title(name)
        notes = [f"{output.path if output else title}: {_summary(transcript)}"]
        if len(audio.tracks) > 1 and self._options.track is None:
            own, *others = map(str, audio.tracks)
            notes.append(
                f"{title}: that was sound track {own}; --track chooses {' or '.join(others)}"
            )
        notes += [f"glisk: {title}, {gap}" for gap in transcript.gaps]
        return Outcome(notes, "" if output else self._form.of(transcript), not transcript.gaps)

    def _open(self, name: str, interrupt: Interrupt) -> Audio:
        assert self._transcriber
        if self._stdin and name == STDIN:
            media = Media(_title(name), Blob(self._stdin), "audio")
        else:
            folder, limits = self._settings.local_media_folder(), self._settings.limits
            parser = MessageParser(folder, True, limits.frames)
            media = parser.local(name, name, "audio")
        with self._decoding:
            return self._transcriber.open(media, interrupt, track=self._options.track)

    def _transcript(
        self, audio: Audio, output: GuardedOutput | None, shows_bar: bool, interrupt: Interrupt
    ) -> Transcript:
        """Transcribes a recording, and stops as soon as the output proves to be the user's."""

        def compare(transcript: Transcript) -> None:
            if output and output.needs_comparing:
                output.compare(opening_of(transcript, self._form.format, self._form.cues).encode())

        assert self._transcriber
        seconds = math.ceil(audio.seconds)
        with progress("Transcribing", seconds, shows_bar, unit=" s", logs=True) as advance:
            return self._transcriber.transcribe(audio, self._options, interrupt, advance, compare)


def _failure(error: InputError) -> Outcome:
    return Outcome([f"glisk: {error}"], error=error)


def _summary(transcript: Transcript) -> str:
    length = clock(transcript.duration).partition(".")[0]
    if not (transcript.segments or transcript.gaps):
        return f"{length}, no speech"
    languages = [transcript.language, *(segment.language for segment in transcript.segments)]
    return ", ".join([length, *filter(None, dict.fromkeys(languages))])
