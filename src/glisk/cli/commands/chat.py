"""`glisk chat`, which holds a conversation in the terminal."""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from glisk.cli import common
from glisk.cli.arguments import settings_of
from glisk.errors import InputError
from glisk.utils.interrupts import interrupt_scope

HELP = """\
/attach FILE ...  send pictures, PDFs, clips, recordings or texts with the next message
/detach           take those off again
/undo             forget the last question and answer
/clear            start again
/exit             leave; so does Ctrl-D. Ctrl-C stops an answer.
//text            send a message that starts with a slash"""


class Chat:
    """A conversation so far, and the files that are attached to its next message."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._history: list[dict[str, object]] = []
        self._keys = common.part_keys(arguments)
        self._attached = [self._part(name) for name in arguments.files]
        self._params = common.sampling_params(arguments)
        self._reader = ThreadPoolExecutor(1, "glisk-ahead")
        self._reading = contextlib.ExitStack()  # Closing it cancels the reading ahead.

    def close(self) -> None:
        self._reading.close()
        self._reader.shutdown()

    def read_ahead(self, assistant: common.Assistant) -> None:
        """Has the model take in the attached pictures while the question is being typed."""
        self._reading.close()
        parts = [each for each in self._attached if isinstance(each, dict) and "image" in each]
        if parts:
            interrupt = self._reading.enter_context(interrupt_scope())
            turn: dict[str, object] = {"role": "user", "content": parts}
            self._reader.submit(assistant.read_ahead, [*self._history, turn], interrupt)

    def _part(self, name: str) -> common.Part:
        return common.file_part(name, self._keys, self._arguments.encoding)

    def command(self, name: str, rest: str) -> None:
        if name == "/attach":
            self._attached += [self._part(file) for file in _file_names(rest)]
            print(f"{len(self._attached)} attached", file=sys.stderr)
        elif name == "/detach":
            self._attached = []
        elif name == "/undo":
            del self._history[-2:]
        elif name == "/clear":
            self._history = []
            self._attached = []
        else:
            print(HELP, file=sys.stderr)

    def say(self, assistant: common.Assistant, text: str) -> None:
        """Asks a question. If that fails or is stopped, it is forgotten, with its files."""
        files = self._attached
        self._attached = []
        message = common.user_message(files, text, assistant)
        with self._reading:
            answer = assistant.answer([*self._history, message], self._params)
        # Templates put their own space before it, and the prefix cache needs the same tokens.
        self._history += [message, {"role": "assistant", "content": answer.removeprefix(" ")}]


def _file_names(text: str) -> list[str]:
    """Reads one name as it was typed, or several as a terminal pastes them."""
    if not text:
        raise InputError("/attach needs a file")
    try:
        names = [text] if Path(text).expanduser().is_file() else shlex.split(text)
        return [str(Path(name).expanduser()) if name.startswith("~") else name for name in names]
    except (ValueError, OSError, RuntimeError) as error:
        raise InputError(f"cannot read those file names: {error}") from error


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives input() its history and editing.
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return


def run(arguments: argparse.Namespace) -> None:
    chat = Chat(arguments)
    with contextlib.ExitStack() as stack:
        assistant = common.Assistant(arguments, settings_of(arguments), stack)
        stack.callback(chat.close)
        chat.read_ahead(assistant)
        print("Ask away. /attach FILE adds a file, /help lists the commands.", file=sys.stderr)
        for line in filter(None, _lines()):
            name, _, rest = line.partition(" ")
            if name in ("/exit", "/quit"):
                return
            try:
                if line.startswith("/") and not line.startswith("//"):
                    chat.command(name, rest.strip())
                    chat.read_ahead(assistant)
                else:
                    chat.say(assistant, line.removeprefix("/"))
            except InputError as error:
                print(f"glisk: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print("\nStopped.", file=sys.stderr)
