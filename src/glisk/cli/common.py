"""What the commands that ask questions share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from glisk.config.defaults import AUTO_SPEECH
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.errors import GliskError, InputError, error_context
from glisk.inputs.conversation import Conversation, PromptOptions, fetch_links
from glisk.inputs.media import Media, range_keys
from glisk.inputs.parts import URL_SCHEMES
from glisk.library.llm import LLM
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.text import detect_encoding, has_text_suffix, read_text
from glisk.media.times import parse_range
from glisk.outputs.results import CompletionOutput, RequestOutput
from glisk.runtime.async_runtime import run_on_new_loop
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.captioner import AudioCaptioner, CaptionerOptions
from glisk.utils.interrupts import Interrupt
from glisk.utils.progress import spinner
from glisk.utils.terminal import printable, without_controls

Part: TypeAlias = dict[str, Any] | Media | str


def captioner_options(arguments: argparse.Namespace) -> CaptionerOptions | None:
    if arguments.transcribe:
        return CaptionerOptions(arguments.transcribe_model or AUTO_SPEECH, arguments.language)
    if arguments.transcribe_model or arguments.language:
        raise InputError("--transcribe-model and --language go with --transcribe")
    return None


class Assistant:
    """The model behind `ask` and `chat`, and any that transcribes for it. `stack` closes them."""

    def __init__(
        self, arguments: argparse.Namespace, settings: Settings, stack: contextlib.ExitStack
    ) -> None:
        self._arguments = arguments
        self._settings = settings
        self._captioner = None
        if wanted := captioner_options(arguments):
            self._captioner = AudioCaptioner(settings, wanted)
            stack.callback(self._captioner.close)
        runtime = Runtime(settings)
        self._llm = stack.enter_context(LLM._for_command(runtime))
        self._runtime = runtime
        self._input_processor = runtime.input_processor

    @property
    def sees(self) -> bool:
        return "image" in self._input_processor.media_kinds

    def blob_of(self, part: Part) -> Blob | None:
        """Returns the content of a part's file, which is fetched if need be."""
        media = self._input_processor.parser(trusted=True).part(part, "the file")
        if isinstance(media, str):
            return None
        run_on_new_loop(fetch_links([media], self._settings))
        return media.source if isinstance(media.source, Blob) else None

    def with_transcripts(self, parts: Sequence[Part]) -> list[Part]:
        """Returns a message's parts, with any transcripts that --transcribe asks for."""
        if not self._captioner:
            return list(parts)
        parser = self._input_processor.parser(trusted=True)
        result: list[Part] = []
        with spinner("Reading", not self._arguments.quiet):
            for part in parts:
                parsed = parser.part(part, "the file")
                if isinstance(parsed, str):
                    result.append(parsed)
                else:
                    result += self._captioner.parts(parsed, self._input_processor)
        return result

    def answer(self, messages: Sequence[dict[str, Any]], params: SamplingParams) -> str:
        """Prints the answer to the messages, after any --system, and returns its text."""
        reading = media_io_kwargs(self._arguments)
        stream = self._llm.stream_chat(self._with_system(messages), params, media_io_kwargs=reading)
        with contextlib.closing(stream):
            return _print_answer(stream, quiet=self._arguments.quiet)

    def read_ahead(self, messages: Sequence[dict[str, Any]], interrupt: Interrupt) -> None:
        """Fills the caches for a question that is yet to come, and that will meet any fault."""
        with contextlib.suppress(GliskError):
            turns = self._input_processor.parser(trusted=True).turns(self._with_system(messages))
            options = PromptOptions(media_io_kwargs=media_io_kwargs(self._arguments))
            given = Conversation(turns, options)
            run_on_new_loop(fetch_links(given.media, self._settings))
            with self._runtime.submit(
                Request(given, SamplingParams(max_tokens=1)), interrupt
            ) as handle:
                handle.result()

    def _with_system(self, messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        system = self._arguments.system
        return [*([{"role": "system", "content": system}] if system else []), *messages]


def sampling_params(arguments: argparse.Namespace) -> SamplingParams:
    return SamplingParams(
        max_tokens=arguments.max_tokens, temperature=arguments.temperature, seed=arguments.seed
    )


def media_io_kwargs(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "video": {"fps": arguments.fps, "num_frames": arguments.num_frames},
        "image": {"pages": arguments.pages},
    }


def part_keys(arguments: argparse.Namespace) -> Mapping[str, object]:
    """Returns --start and --end as the keys of a video's or a recording's message part."""
    parse_range(arguments.start, arguments.end)  # A mistake shows before the model loads.
    return range_keys(arguments.start, arguments.end)


def file_part(
    name: str, keys: Mapping[str, object] | None = None, encoding: str | None = None
) -> Part:
    """Returns a text file's text, or else a message part for a path or a URL.

    The part has `keys` unless it is known to be an image. An unreadable file fails here, before the
    model loads.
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


def user_message(
    parts: Sequence[Part], text: str, assistant: Assistant | None = None
) -> dict[str, Any]:
    """Returns a message of the parts and then the text. A blank line separates two texts."""
    content: list[Part] = []
    for part in [*parts, text]:
        if isinstance(part, str) and content and isinstance(content[-1], str):
            content[-1] = f"{content[-1]}\n\n{part}"
        else:
            content.append(part)
    if len(content) == 1:
        return {"role": "user", "content": content[0]}
    return {
        "role": "user",
        "content": assistant.with_transcripts(content) if assistant else content,
    }


def _print_answer(stream: Iterator[RequestOutput], *, quiet: bool) -> str:
    """Prints the answer to stdout as it comes, and reasoning, progress and timings to stderr."""
    with spinner("Reading", not quiet):
        output = next(stream)
    answer = CompletionOutput(0)
    while True:
        delta = output.outputs[0]
        if delta.reasoning and not quiet:
            print(without_controls(delta.reasoning), end="", file=sys.stderr, flush=True)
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
