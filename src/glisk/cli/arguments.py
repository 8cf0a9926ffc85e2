"""Every command's flags, spelled as vLLM's, with dashes or underscores.

They are apart from the commands, so that --help imports nothing heavy.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, get_args

import glisk
from glisk.cli import flags
from glisk.cli.flags import interval, json_object, positive, seconds
from glisk.cli.help import HelpAction, examples
from glisk.cli.vllm_syntax import config_words, models_in, normalise_argv, read_config
from glisk.config import defaults, vllm_options
from glisk.config.checks import count, duration
from glisk.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from glisk.errors import InputError
from glisk.media.stream_address import without_urls
from glisk.tasks.documents.formats import SUFFIXES

if TYPE_CHECKING:
    from glisk.config.settings import Settings

MODEL_JSON_FLAGS = {
    "--override-generation-config": 'defaults for sampling, like {"temperature": 0.2}',
    "--default-chat-template-kwargs": 'variables, like {"enable_thinking": false}',
    "--hf-overrides": "changes to the model's config.json",
    "--pooler-config": 'in place of the model\'s own, like {"pooling_type": "MEAN"}',
}
VLLM_JSON_FLAGS = "--compilation-config -cc --attention-config --structured-outputs-config".split()
JSON_FLAGS = {*flags.MEDIA_JSON_FLAGS, *MODEL_JSON_FLAGS, *VLLM_JSON_FLAGS, "--speculative-config"}
NAMING_FLAGS = ("served_model_name", "aliases", "lora_modules")  # No two models can share them.
SHORT_FLAGS = {
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "compilation_config": "-cc",
    "optimization_level": "-O",
}


class Parser(argparse.ArgumentParser):
    @property
    def flags(self) -> set[str]:
        return {flag for action in self._actions for flag in action.option_strings}

    def format_help(self) -> str:
        return f"{examples(self.prog)}\n{super().format_help()}"

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {without_urls(message)} (see --help)\n")


def settings_of(arguments: argparse.Namespace, **own_defaults: Any) -> "Settings":
    """Returns the engine's settings among the arguments, over a command's `own_defaults`."""
    from glisk.config.settings import Settings  # It imports pydantic, which --help does without.

    given = {option.name: getattr(arguments, option.name, None) for option in fields(Settings)}
    chosen = {name: value for name, value in given.items() if value is not None}
    return Settings(**own_defaults | chosen)


def _ask_flags(parser: Parser) -> None:
    about = "a picture, PDF, clip, recording, text, folder, URL, or -"
    parser.add_argument("files", nargs="*", metavar="FILE", help=about)
    parser.add_argument("question", metavar="QUESTION", help="or - for piped text")
    parser.add_argument("--quiet", "-q", action="store_true", help="print no timings")
    flags.add_ocr(parser)
    flags.add_answer(parser)


def _serve_flags(parser: Parser) -> None:
    add = parser.add_argument
    about = "hub names, folders or GGUF files (default: one for each job, and all that are here)"
    add("served", nargs="*", metavar="MODEL", help=about)
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=int, default=8000, help="default: 8000")
    add("--served-model-name", nargs="+", metavar="NAME", help="default: MODEL")
    add("--aliases", nargs="+", metavar="NAME", help="further names")
    about = "for which one of several models stays idle, like 1h, or -1 for ever (default: 5m)"
    add("--keep-alive", type=duration, metavar="TIME", help=about)
    add("--max-memory", type=count, metavar="N", help="for several models (default: 80%% of spare)")
    about = "let a request name any model of the hub, and download it"
    add("--allow-pulls", action="store_true", default=None, help=about)
    add("--api-key", nargs="+", metavar="KEY", help="default: $GLISK_API_KEY or $VLLM_API_KEY")
    add("--allowed-origins", nargs="+", metavar="ORIGIN", help="web pages that may call the server")
    add("--shutdown-timeout", type=count, default=25, metavar="S", help="to drain (default: 25)")
    add("--max-body-bytes", type=count, metavar="N", help="default: 2G")
    add("--max-queued-requests", type=count, metavar="N", help="default: 256, or two batches")
    add("--max-queued-bytes", type=count, metavar="N", help="default: 4G")
    add("--tool-call-parser", choices=TOOL_CALL_PARSERS, help="default: by the chat template")
    add("--reasoning-parser", choices=REASONING_PARSERS, help="default: by the model's tokens")
    add("--config", metavar="FILE", help="flags in YAML, under those on the command line")
    add("--seed", type=int, help="for the requests that have none, in order")
    add("--generation-config", metavar="DIR", help="auto (the model's; default), vllm (none)")
    for flag, about in MODEL_JSON_FLAGS.items():
        add(flag, type=json_object, metavar="JSON", help=about)
    add("--language-model-only", action=argparse.BooleanOptionalAction, help="take only text")
    about = "pooling embeds and scores (default: by the model)"
    add("--runner", choices=defaults.RUNNERS, help=about)
    add("--enable-lora", action=argparse.BooleanOptionalAction, help="allow adapters")
    add("--lora-modules", nargs="+", metavar="NAME=PATH", help="adapters, each served as a model")
    add("--root-path", default="", metavar="PATH", help="a prefix that a proxy puts before routes")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="its key")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities of clients' certificates")
    add("--ssl-cert-reqs", type=int, choices=[0, 1, 2], help="2 demands one of each client")
    add("--ssl-ciphers", metavar="LIST", help="as OpenSSL names them")
    flags.add_ray(parser, encoders=True)
    flags.add_engine(parser)
    _vllm_flags(parser)


def _vllm_flags(parser: Parser) -> None:
    for name in vllm_options.NAMES:
        flag = name.replace("_", "-")
        add = partial(parser.add_argument, dest=name, help=argparse.SUPPRESS)
        if name in vllm_options.IGNORED_SWITCHES:
            add(f"--{flag}", action="store_true")
            add(f"--no-{flag}", action="store_const", const="False", default=False)
        elif name.endswith(("sizes", "processors")):
            add(f"--{flag}", nargs="+")
        else:
            add(*filter(None, [f"--{flag}", SHORT_FLAGS.get(name)]))


def _chat_flags(parser: Parser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="attached to the first message")
    parser.add_argument("--quiet", "-q", action="store_true", help="print no timings")
    flags.add_answer(parser)


def _watch_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="an RTSP or HTTP URL, a camera like /dev/video0, a file")
    add("--prompt", "-p", metavar="TEXT", help="what to ask of each scene")
    flags.add_fields(parser, "values to answer with, like people:integer,door_open:boolean")
    add("--window", type=seconds, metavar="SECONDS", help="also show the frames of so long before")
    add("--threshold", type=float, metavar="SHARE", help="that has to change (default: 0.025)")
    add("--settle", type=seconds, metavar="SECONDS", help="to wait for rest, at most (default: 3)")
    add("--fps", type=float, help="frames to look at per second (default: 1)")
    add("--detail", choices=["low", "auto", "high", "original"], help="of frames (default: low)")
    flags.add_range(parser)
    add("--live", action="store_true", help="skip and reconnect, though the URL claims a length")
    add("--quiet", "-q", action="store_true", help="tell of skips only in the lines")
    flags.add_sampling(parser)
    flags.add_engine(parser, flags.SEEING_DEFAULT)


def _batch_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="a folder, a quoted pattern, or a CSV or JSONL list")
    add("--output", "-o", required=True, metavar="FILE", help="CSV if it ends in .csv, else JSONL")
    add("--prompt", "-p", metavar="TEXT", help="what to ask of each file")
    add("--schema", metavar="FILE", help="a JSON schema for each answer")
    flags.add_fields(parser, "columns to extract, like shop,date:date,total:number")
    add("--confidence", action="store_const", const=True, help="say how sure each value is")
    about = "write each file's vector (default model: SigLIP 2, or MiniLM for texts alone)"
    add("--embed", action="store_const", const=True, help=about)
    add(
        "--truncate",
        action="store_const",
        const=True,
        help="with --embed: cut long texts, not average their parts",
    )
    add("--limit", type=positive, metavar="N", help="stop after this many files")
    add("--per-page", action="store_true", help="give each page of a document its own row")
    add("--every", type=interval, metavar="SECONDS", help="give each such stretch its own row")
    flags.add_overwrite(parser, "start again, in place of resuming")
    flags.add_ray(parser)
    flags.add_answer(parser)


def _convert_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a PDF, a scan, a folder, or - for stdin")
    add("--output", "-o", metavar="PATH", help="a file for all, or a folder (default: stdout)")
    add("--to", choices=SUFFIXES, help="default: by the output's suffix, or else markdown")
    flags.add_pages(parser)
    about = "auto: the model reads what a PDF's own text cannot give; never: it reads every page"
    choices = get_args(defaults.TextLayerUse)
    add("--text-layer", choices=choices, default="auto", help=f"{about}; only: it reads nothing")
    add("--password", help="of the PDFs (default: GLISK_PDF_PASSWORD)")
    about = f"for one page (default: {defaults.PAGE_TOKENS})"
    add("--max-tokens", type=positive, default=defaults.PAGE_TOKENS, metavar="N", help=about)
    flags.add_overwrite(parser)
    add("--reread", action="store_true", help="read the pages again, though a run has kept them")
    flags.add_ray(parser)
    flags.add_engine(parser, defaults.DOCUMENT_MODEL)


def _transcribe_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a recording, a video, a URL, or - for stdin")
    about = "a file like talk.srt, or a folder (default: stdout)"
    add("--output", "-o", metavar="PATH", help=about)
    add(
        "--to",
        choices=defaults.TRANSCRIPT_FORMATS,
        help="default: by the output's suffix, or else txt",
    )
    about = "print each utterance as it ends; FILE may also be mic, mic:DEVICE or a stream's URL"
    add("--live", action="store_true", help=about)
    add("--track", metavar="N|CODE", help="the sound track's number from 1, or its language")
    add("--language", metavar="CODE", help="like de (default: found for each stretch)")
    add("--translate", action="store_true", help="write it in English")
    add("--prompt", "-p", metavar="TEXT", help="shows the model names, spelling and style")
    add("--word-times", action="store_true", help="time each word, in json")
    for name, default in ("width", defaults.MAX_LINE_WIDTH), ("count", defaults.MAX_LINE_COUNT):
        about = f"of a subtitle (default: {default})"
        add(f"--max-line-{name}", type=positive, default=default, metavar="N", help=about)
    add("--temperature", type=float, default=0.0, metavar="T", help="to begin with (default: 0)")
    flags.add_overwrite(parser)
    flags.add_ray(parser)
    flags.add_engine(parser, flags.SPEECH_DEFAULT)


def _search_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a folder, a file, or the output of batch --embed")
    add("query", nargs="?", metavar="QUERY", help="what to find (default: only update the index)")
    add("--like", metavar="FILE", help="find pictures like this one")
    add("--top", type=positive, default=defaults.TOP, metavar="N", help=f"default: {defaults.TOP}")
    add("--json", action="store_true", help="write an object on each line")
    add("--output", "-o", metavar="FILE", help="also write a page of thumbnails, like sheet.html")
    add("--speech", action="store_true", help="also index what is said")
    flags.add_ocr(parser)
    add("--rebuild", action="store_true", help="read every file again")
    add("--text-model", metavar="MODEL", help=f"default: {defaults.TEXT_EMBEDDING_MODEL}")
    flags.add_encoding(parser)
    flags.add_overwrite(parser)
    flags.add_ray(parser)
    flags.add_engine(parser, defaults.EMBEDDING_MODEL)


def _inspect_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a picture, PDF or video, or its URL")
    add("--output", "-o", metavar="PICTURE", help="draw it all into this file, like view.png")
    add("--prompt", "-p", default="", metavar="TEXT", help="a question to count too")
    flags.add_overwrite(parser)
    flags.add_reading(parser)
    flags.add_media(parser)


def _verify_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("verified", metavar="MODEL", help="a hub name, folder or GGUF file")
    add("files", nargs="*", metavar="FILE", help="pictures, PDFs or clips (default: one is drawn)")
    add("--reference", metavar="MODEL", help="what transformers is to load, if not MODEL")
    add("--steps", type=int, default=32, metavar="N", help="tokens to compare (default: 32)")
    flags.add_engine(parser)


def _sample_flags(parser: Parser) -> None:
    parser.add_argument(
        "output", nargs="?", default="sample.png", metavar="FILE", help="default: sample.png"
    )
    flags.add_overwrite(parser)


def _pull_flags(parser: Parser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a hub name")
    parser.add_argument("--dtype", help="for which to pack its weights (default: auto)")


def _rm_flags(parser: Parser) -> None:
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a name from `glisk list`")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")


def _node_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", help="this machine's own, on the cluster's network")
    add("--join", metavar="HEAD", help="the head's address (default: be the head)")
    add("--cores", type=count, metavar="N", help="that replicas may use (default: all)")


def _completion_flags(parser: Parser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"], help="the shell")


COMMANDS = {
    "ask": ("answer a question about pictures, documents, clips or recordings", _ask_flags),
    "chat": ("hold a conversation in the terminal", _chat_flags),
    "convert": ("turn documents into Markdown, HTML, JSON or text", _convert_flags),
    "transcribe": ("turn speech into text or subtitles", _transcribe_flags),
    "search": ("find photos, moments and pages by describing them", _search_flags),
    "batch": ("ask the same of many files, into a table", _batch_flags),
    "watch": ("ask about a stream, a camera or a clip whenever its scene changes", _watch_flags),
    "inspect": ("show what the model is given, without running it", _inspect_flags),
    "serve": ("serve the APIs of OpenAI, Anthropic and Ollama", _serve_flags),
    "node": ("make this machine the head or a node of a cluster", _node_flags),
    "list": ("show the models that have been downloaded", lambda _: None),
    "pull": ("download models, and pack their weights", _pull_flags),
    "rm": ("delete models, and their packed weights", _rm_flags),
    "verify": ("compare a model's answers with transformers'", _verify_flags),
    "sample": ("draw a picture to try, and print its name", _sample_flags),
    "info": ("show the kernels and threads that would be used", lambda _: None),
    "completion": ("print a script with which a shell completes commands", _completion_flags),
}


def _parse_command(command: Parser, name: str, argv: Sequence[str]) -> argparse.Namespace:
    def read(words: Sequence[str], **earlier: Any) -> argparse.Namespace:
        earlier.pop("served", None)  # argparse would warn of a positional, and print every key.
        words = normalise_argv(words, command.flags, JSON_FLAGS)
        return command.parse_intermixed_args(words, argparse.Namespace(**earlier))

    arguments = read(argv, command=name)
    if name == "serve":
        config = read_config(arguments.config) if arguments.config else {}
        models = models_in(config)
        if config:
            arguments = read(argv, **vars(read(config_words(config), **vars(arguments))))
        common = vars(arguments) | dict.fromkeys(NAMING_FLAGS)
        arguments.models = [read(config_words(each), **common) for each in models]
        vllm_options.check_vllm_options(
            {key: getattr(arguments, key) or None for key in sorted(vllm_options.NAMES)}
        )
    return arguments


def build_parser(is_wanted: Callable[[str], bool]) -> tuple[Parser, dict[str, Parser]]:
    """Returns the parser and each command's. Only those that are wanted get their flags."""
    parser = Parser(
        prog="glisk",
        description="Ask questions of pictures, documents, video and sound.",
        epilog="glisk COMMAND --help has more examples.",
    )
    parser.add_argument("--version", action="version", version=f"glisk {glisk.__version__}")
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", prog="glisk")
    commands = {}
    for name, (about, add_flags) in COMMANDS.items():
        # No abbreviations: a new flag would break the scripts that used one.
        command = group.add_parser(
            name, help=about, description=about, allow_abbrev=False, add_help=False
        )
        about = "show the main flags, or with =all every one"
        command.add_argument(
            "--help", "-h", action=HelpAction, nargs="?", metavar="all", help=about
        )
        if is_wanted(name):
            add_flags(command)
        commands[name] = command
    return parser, commands


def parse(argv: Sequence[str]) -> argparse.Namespace:
    name = argv[0] if argv else ""
    parser, commands = build_parser(name.__eq__)
    if name not in commands:
        return parser.parse_args(argv)
    try:
        return _parse_command(commands[name], name, argv[1:])
    except InputError as error:
        commands[name].error(str(error))
