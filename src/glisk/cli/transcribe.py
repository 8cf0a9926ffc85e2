"""glisk transcribe"""

import argparse
import contextlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from glisk.cli.answering import file_part, shown
from glisk.cli.arguments import settings_of
from glisk.config.settings import SPEECH_MODEL
from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.progress import progress
from glisk.runtime.runtime import Runtime
from glisk.speech.formats import WRITERS, clock, writer
from glisk.speech.recogniser import SpeechOptions
from glisk.speech.transcriber import Transcriber
from glisk.speech.transcript import Transcript

SOME_FAILED = 3  # The exit status if the other files were written.


def run(arguments: argparse.Namespace) -> int:
    names = arguments.files
    output = arguments.output
    is_folder = bool(output) and (output.endswith("/") or Path(output).is_dir() or len(names) > 1)
    format = _format(arguments.to, None if is_folder else output)
    targets = _targets(names, output, format, is_folder)
    if arguments.word_times and format != "json":
        raise InputError("only json has room for --word-times")
    options = SpeechOptions(
        language=arguments.language,
        prompt=arguments.prompt,
        translate=arguments.translate,
        timestamps="word" if arguments.word_times else "segment",
        temperature=arguments.temperature,
    )
    if len(names) == 1:
        file_part(names[0])  # It fails before the model loads.
    failures = 0
    with contextlib.closing(Runtime(settings_of(arguments, model=SPEECH_MODEL))) as runtime:
        transcriber = Transcriber(runtime)
        transcriber.check(options)
        reader = runtime.prompter.reader(trusted=True)
        for name, target in zip(names, targets, strict=True):
            try:
                transcript = _transcribe(transcriber, reader.local(name, name, "audio"), options)
            except InputError as error:
                print(f"glisk: {error}", file=sys.stderr)
                failures += 1
                continue
            _write(transcript, format, target)
            print(f"{target or name}: {_summary(transcript)}", file=sys.stderr)
    return 1 if failures == len(names) else SOME_FAILED if failures else 0


def _format(chosen: str | None, file: str | None) -> str:
    suffix = Path(file or "").suffix.removeprefix(".").lower()
    if chosen and suffix in WRITERS and suffix != chosen:
        raise InputError(f"--to {chosen} does not go with the name {file}")
    format = chosen or suffix or "txt"
    writer(format)
    return format


def _targets(
    names: Sequence[str], output: str | None, format: str, is_folder: bool
) -> Sequence[Path | None]:
    """Returns where each transcript goes, and makes the folder. None is stdout."""
    if output is None:
        if len(names) > 1 and format in ("srt", "vtt"):
            raise InputError("subtitles of several files need --output, with a folder")
        return [None] * len(names)
    path = Path(output)
    if is_folder and path.suffix.removeprefix(".") in WRITERS and not path.is_dir():
        raise InputError(f"--output must be a folder for several files, not {output}")
    targets = [path / f"{Path(name).stem}.{format}" for name in names] if is_folder else [path]
    if len(set(targets)) < len(targets):
        twice = max(targets, key=targets.count)
        raise InputError(f"two files have one name, and would both be written to {twice}")
    if {target.resolve() for target in targets} & {Path(name).resolve() for name in names}:
        raise InputError("--output is the input")
    try:
        targets[0].parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {error.filename}: {error.strerror}") from error
    return targets


def _transcribe(transcriber: Transcriber, media: Media, options: SpeechOptions) -> Transcript:
    sound = transcriber.open(media)
    with progress("Transcribing", math.ceil(sound.seconds), unit=" s", logs=True) as advance:
        return transcriber.transcribe(sound, options, advance=advance)


def _write(transcript: Transcript, format: str, target: Path | None) -> None:
    if target:
        transcript.save(target, format)
    else:
        print(shown(transcript.to(format)), end="", flush=True)


def _summary(transcript: Transcript) -> str:
    length = clock(transcript.duration).partition(".")[0]
    if not transcript.segments:
        return f"{length}, no speech"
    return ", ".join(filter(None, [length, transcript.language]))
