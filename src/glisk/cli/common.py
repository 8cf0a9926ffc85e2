"""What the commands that ask questions share."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from glisk.config.defaults import SPEECH_MODEL
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.media import Media, range_keys
from glisk.inputs.parts import URL_SCHEMES
from glisk.library.llm import LLM
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.text import detect_encoding, has_text_suffix, read_text
from glisk.media.times import parse_range
from glisk.outputs.results import CompletionOutput, RequestOutput
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.captioner import AudioCaptioner, CaptionerOptions
from glisk.utils.progress import spinner

Part: TypeAlias = dict[str, Any] | Media | str
Attach: TypeAlias = Callable[[Sequence[Part]], list[Part]]


def library(runtime: Runtime) -> LLM:
    return LLM._for_command(runtime)


def captioner_options(arguments: argparse.Namespace) -> CaptionerOptions | None:
    if arguments.transcribe:
        return CaptionerOptions(arguments.transcribe_model or SPEECH_MODEL, arguments.language)
    if arguments.transcribe_model or arguments.language:
        raise InputError("--transcribe-model and --language go with --transcribe")
    return None


@contextlib.contextmanager
def open_llm(arguments: argparse.Namespace, settings: Settings) -> Iterator[tuple[LLM, Attach]]:
    """Yields the model, and what adds to a message's files any transcripts that were asked for."""
    if not (wanted := captioner_options(arguments)):
        with library(Runtime(settings)) as llm:
            yield llm, list
        return
    with contextlib.closing(AudioCaptioner(settings, wanted)) as captioner:
        runtime = Runtime(settings)
        reader = runtime.input_processor.parser(trusted=True)

        def with_transcript(part: Part) -> Sequence[Part]:
            read = reader.part(part, "the file")
            return (
                [read] if isinstance(read, str) else captioner.parts(read, runtime.input_processor)
            )

        def attach(parts: Sequence[Part]) -> list[Part]:
            with spinner("Reading", not arguments.quiet):
                return [each for part in parts for each in with_transcript(part)]

        with library(runtime) as llm:
            yield llm, attach


def sampling_params(arguments: argparse.Namespace) -> SamplingParams:
    return SamplingParams(
        max_tokens=arguments.max_tokens, temperature=arguments.temperature, seed=arguments.seed
    )


def media_io_kwargs(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "video": {"fps": arguments.fps, "num_frames": arguments.num_frames},
        "image": {"pages": arguments.pages},
    }


def initial_messages(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def part_keys(arguments: argparse.Namespace) -> Mapping[str, object]:
    """Returns --start and --end as the keys of a clip's or a recording's message part."""
    parse_range(arguments.start, arguments.end)  # A mistake shows before the model loads.
    return range_keys(arguments.start, arguments.end)


def file_part(
    name: str, keys: Mapping[str, object] | None = None, encoding: str | None = None
) -> Part:
    """Returns a text file's text, or else a message part for a path or URL, with `keys` unless it
    is known to be still. An unreadable file fails before the model loads.
    """
    keys = keys or {}
    if name.lower().startswith(URL_SCHEMES):
        return {"type": "file", "file": {"file_data": name}, **keys}
    blob = Blob(Path(name))
    with error_context(name):
        if has_text_suffix(name) and not files.is_still(blob):
            return _text(name, blob, encoding)
        kind = files.kind_of(blob)
    return {"type": kind, kind: name, **({} if kind == "image" else keys)}


def piped_part(path: Path, keys: Mapping[str, object], encoding: str | None) -> Part:
    """Returns the text or the media in a copy of stdin, which has no name to tell them apart."""
    blob = Blob(path)
    with error_context("stdin"):
        if not files.is_still(blob) and (encoding or detect_encoding(blob.head)):
            return _text("stdin", blob, encoding)
        kind = files.kind_of(blob)
    return Media("stdin", blob, kind, keys={} if kind == "image" else keys)


def _text(name: str, blob: Blob, encoding: str | None) -> str:
    if not blob.head:
        raise InputError("it is empty")
    return read_text(name, blob, encoding).strip("\n")


def user_message(parts: Sequence[Part], text: str, attach: Attach = list) -> dict[str, Any]:
    """Returns a message of the parts and then the text. A blank line parts a text from the next."""
    content: list[Part] = []
    for part in [*parts, text]:
        if isinstance(part, str) and content and isinstance(content[-1], str):
            content[-1] = f"{content[-1]}\n\n{part}"
        else:
            content.append(part)
    return {"role": "user", "content": attach(content) if len(content) > 1 else content[0]}


def print_answer(stream: Iterator[RequestOutput], *, quiet: bool) -> str:
    """Prints the answer to stdout as it comes, and reasoning, progress and timings to stderr."""
    with spinner("Reading", not quiet):
        output = next(stream)
    answer = CompletionOutput(0)
    while True:
        delta = output.outputs[0]
        if delta.reasoning and not quiet:
            print(_harmless(delta.reasoning), end="", file=sys.stderr, flush=True)
        text = delta.text if answer.text.strip() else delta.text.lstrip()
        print(printable(text), end="", flush=True)
        answer.extend(delta)
        if output.finished:
            break
        output = next(stream)
    print(flush=True)
    if answer.finish_reason == "length":
        print("The answer was cut short by --max-tokens or the context's length.", file=sys.stderr)
    if not quiet:
        print(_timings(output, len(answer.token_ids)), file=sys.stderr)
    return answer.text


def printable(text: str) -> str:
    """Returns a model's text as it may go to stdout."""
    return _harmless(text) if sys.stdout.isatty() else text


def _harmless(text: str) -> str:
    """Replaces control characters, since a picture could make the model write escape sequences."""
    return "".join(
        "\ufffd" if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f" else c for c in text
    )


def _timings(output: RequestOutput, tokens: int) -> str:
    metrics = output.metrics
    rate = ""
    if tokens > 1 and metrics.generate_seconds:
        rate = f" at {(tokens - 1) / metrics.generate_seconds:.0f}/s"
    return (
        f"{len(output.prompt_token_ids)} prompt tokens ({output.num_cached_tokens} cached), "
        f"first token in {metrics.first_token_seconds:.2f} s "
        f"(media {metrics.fetch_seconds + metrics.media_seconds:.2f}, "
        f"tower {metrics.tower_seconds:.2f}, prefill {metrics.prefill_seconds:.2f}), "
        f"{tokens} tokens{rate}"
    )
