"""The groups of flags that several commands share, and the parsers of their values.

On a parser's ValueError, argparse's message has the function's name.
"""

import argparse
import json
from functools import partial
from typing import Any

from glisk.backends.names import DEVICES
from glisk.cli.vllm_syntax import key_values
from glisk.config.checks import context_length, count
from glisk.config.defaults import DEFAULT_MODEL
from glisk.errors import InputError
from glisk.media.pages import PageRanges
from glisk.media.times import parse_time
from glisk.tasks.extraction.printed import DATE_ORDERS

MEDIA_JSON_FLAGS = {
    "--mm-processor-kwargs": 'how pictures are sized, like {"max_pixels": 500000}',
    "--media-io-kwargs": 'how files are read, like {"video": {"fps": 1}}',
    "--limit-mm-per-prompt": 'files in one request, like {"image": 4, "video": 1}',
    "--media-limits": 'bounds on files, like {"pixels": 50000000}',
}

MIN_INTERVAL_SECONDS = 0.01
SEEING_DEFAULT = "a SmolVLM of 256M, for stills or for video"
SPEECH_DEFAULT = "auto, which is Parakeet, and Whisper for what that cannot do"


def add_media(parser: argparse.ArgumentParser, model: str = DEFAULT_MODEL) -> None:
    parser.add_argument("--model", "-m", help=f"a hub name, folder or GGUF file (default: {model})")
    parser.add_argument("--mmproj", metavar="FILE", help="a GGUF model's projector")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    add = parser.add_argument_group("media").add_argument
    about = "tokens in a prompt and its answer, or auto"
    add("--max-model-len", type=context_length, metavar="N", help=about)
    about = "shrink pictures to fit this many tokens"
    add("--max-image-tokens", type=count, metavar="N", help=about)
    about = "the share of a clip to drop (default: 0)"
    add("--video-pruning-rate", type=float, metavar="Q", help=about)
    add("--video-pruning-method", choices=["evs", "frames"], help="drop tokens (default) or frames")
    for flag, about in MEDIA_JSON_FLAGS.items():
        add(flag, type=key_values if "limit" in flag else json_object, metavar="JSON", help=about)
    add("--allowed-local-media-path", metavar="DIR", help="allow file: URLs under this folder")
    add("--allowed-media-domains", nargs="+", metavar="HOST", help="fetch from these hosts only")
    add("--chat-template", metavar="FILE", help="a Jinja template, as a file or as text")


def add_engine(parser: argparse.ArgumentParser, model: str = DEFAULT_MODEL) -> None:
    add_media(parser, model)
    add = parser.add_argument_group("engine").add_argument
    add("--device", choices=DEVICES, help="default: auto, which is cuda where there is one")
    about = "auto (int8 on a CPU, bfloat16 on a GPU), float32 (exact), int6, int4, float16"
    add("--dtype", help=about)
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="default: 0.9")
    add("--enforce-eager", action="store_true", help="use no CUDA graphs")
    add("--threads", type=int, metavar="N", help="default: one per physical core")
    about = "of those, for a few streams (default: one socket's performance cores)"
    add("--decode-threads", type=int, metavar="N", help=about)
    about = "default: 256, or more on many cores or a GPU"
    add("--max-num-batched-tokens", type=count, metavar="N", help=about)
    add("--max-num-seqs", type=count, metavar="N", help="answers at once (CPU default: 32)")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="default: on")
    add("--kv-cache-memory-bytes", type=count, metavar="N", help="default: about 1G")
    add("--encoder-cache-bytes", type=count, metavar="N", help="default: 256M on a CPU")
    add("--kv-offloading-size", type=float, metavar="GIB", help="host memory for evicted entries")
    add("--cache-dir", metavar="DIR", help="keep embeddings and the KV cache across restarts")
    add("--cache-dir-size", type=count, metavar="N", help="default: 10G")
    add("--speculation", action=argparse.BooleanOptionalAction, help="drafts (default: on)")
    about = 'how to draft, like {"model": "a/smaller-model"}'
    add("--speculative-config", type=json_object, metavar="JSON", help=about)
    _add_parallel(parser)


def _add_parallel(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("one model on several GPUs").add_argument
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="GPUs that share each layer")
    add("--pipeline-parallel-size", "-pp", type=int, metavar="N", help="stages of layers")
    about = "give each GPU whole experts"
    add("--enable-expert-parallel", "-ep", action=argparse.BooleanOptionalAction, help=about)
    about = "after which a GPU or a cluster counts as stuck (default: 300)"
    add("--distributed-timeout-seconds", type=float, metavar="S", help=about)


def add_ray(parser: argparse.ArgumentParser, *, encoders: bool = False) -> None:
    add = parser.add_argument_group("Ray").add_argument
    add("--replicas", type=int, metavar="N", help="run this many engines, on Ray")
    if encoders:
        add("--encoders", type=int, default=0, metavar="M", help="and this many picture encoders")
    add("--ray-address", metavar="ADDRESS", help="a cluster (default: start Ray on this machine)")


def add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("answer").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", type=count, default=512, metavar="N", help="default: 512")
    about = "default: 0, the likeliest answer"
    add("--temperature", type=float, default=0.0, metavar="T", help=about)
    add("--seed", type=int, help="for a repeatable answer at a temperature above 0")


def add_encoding(parser: argparse.ArgumentParser) -> None:
    about = "of a text or a list, like cp1250 (default: detect)"
    parser.add_argument("--encoding", type=encoding, metavar="NAME", help=about)


def add_ocr(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ocr", action="store_true", help="also search the words of scans")


def add_answer(parser: argparse.ArgumentParser) -> None:
    add_encoding(parser)
    add_sampling(parser)
    add = parser.add_argument_group("speech, for a model that cannot hear").add_argument
    add("--transcribe", action="store_const", const=True, help="put what is said into the prompt")
    add("--transcribe-model", metavar="MODEL", help=f"default: {SPEECH_DEFAULT}")
    add("--language", metavar="CODE", help="of the speech, like de (default: detect)")
    add_reading(parser)
    add_engine(parser, SEEING_DEFAULT)


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fps", type=float, help="frames to sample per second of video")
    parser.add_argument("--num-frames", type=int, metavar="N", help="frames to sample from a video")
    add_range(parser)
    add_pages(parser)


def add_range(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, type=seconds, metavar="TIME")
    add("--start", help="begin a video or a recording here, like 90 or 1:30")
    add("--end", help="and end it here")


def add_pages(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pages", type=pages, metavar="LIST", help="of each document, like 2-5,9")


def add_fields(parser: argparse.ArgumentParser, about: str) -> None:
    add = parser.add_argument
    add("--fields", metavar="LIST", help=about)
    about = "one more, with a description, like 'total:number=what was paid, with tax'"
    add("--field", action="append", metavar="FIELD", help=about)
    add("--date-order", type=str.upper, choices=DATE_ORDERS, help="of printed dates")
    add("--decimal-mark", choices=[".", ","], metavar="MARK", help="of printed numbers: . or ,")


def add_overwrite(
    parser: argparse.ArgumentParser,
    about: str = "replace a file that is not Glisk's, or was changed",
) -> None:
    parser.add_argument("--overwrite", action="store_true", help=about)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(name) from error
    return name


def positive(text: str) -> int:
    if (number := count(text)) < 1:
        raise ValueError(text)
    return number


def pages(text: str) -> str:
    try:
        PageRanges.parse(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from error
    return text


def seconds(text: str) -> float:
    try:
        return parse_time(text, "it")
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from error


def interval(text: str) -> float:
    if (length := seconds(text)) < MIN_INTERVAL_SECONDS:
        raise argparse.ArgumentTypeError(f"it must be at least {MIN_INTERVAL_SECONDS} seconds")
    return length
