"""Changes that a test makes to a server. Each runs in the server's process, before it starts."""

import atexit
import importlib
import resource
import sys
import time
from pathlib import Path

from glisk.engine.scheduler import Scheduler
from glisk.media import files
from glisk.models.runner import LocalModelRunner
from glisk.server import connection, run
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcriber import Transcriber, WindowResult
from glisk.utils.interrupts import pause

HELD = 96  # After `hold_tall_images`, the tower never finishes an image of this height.
POLL_SECONDS = 0.005


def limit_memory(size):
    resource.setrlimit(resource.RLIMIT_DATA, (size, -1))


def set_constant(module, name, value):
    setattr(importlib.import_module(module), name, value)


def slow_decoder(seconds):
    """Makes each step slow enough to be caught in the act."""
    forward = LocalModelRunner.forward

    def slow_forward(*arguments):
        time.sleep(seconds)
        return forward(*arguments)

    LocalModelRunner.forward = slow_forward


def hold_tower(is_held, extra_slices=0):
    """Makes the tower wait while `is_held(pieces)`, and then for some more slices."""
    encode = LocalModelRunner.encode

    def held_encode(self, encoder, pieces, adapter=None):
        while is_held(pieces):
            time.sleep(POLL_SECONDS)
            yield
        for _ in range(extra_slices):
            time.sleep(POLL_SECONDS)
            yield
        return (yield from encode(self, encoder, pieces, adapter))

    LocalModelRunner.encode = held_encode


def hold_tall_images(extra_slices=0):
    hold_tower(lambda pieces: any(pixels.shape[1] == HELD for pixels in pieces), extra_slices)


def short_timeouts():
    """Shortens the waits for slow clients, and slows the decoder."""
    connection.HEADER_SECONDS = 2
    connection.PACE_SECONDS = 5
    connection.MAX_CONNECTIONS = 400
    slow_decoder(0.005)


def slow_and_breakable():
    """Slows the tower and the decoder. The token 270 fails its step, and no video ever opens."""
    forward = LocalModelRunner.forward

    def breakable_forward(self, chunks):
        if any(270 in chunk.token_ids and chunk.start == 0 for chunk in chunks):
            raise RuntimeError("a bad token")
        return forward(self, chunks)

    def open_endless_video(blob, background, limits, interrupt, *_):
        while True:
            time.sleep(0.01)
            interrupt()

    LocalModelRunner.forward = breakable_forward
    files.open_video = open_endless_video
    slow_decoder(0.01)
    hold_tall_images(extra_slices=40)


def held_by_files(folder):
    """Makes the tower wait for the file "go", and the exit for the file "exit". The token 271
    kills the engine. No deadline passes on a slow machine.
    """
    add = Scheduler.add

    def fatal_add(self, sequence):
        if sequence.tokens == [271]:
            raise RuntimeError("a fatal token")
        add(self, sequence)

    @atexit.register
    def held_exit():
        print("Exiting", file=sys.stderr)
        while not Path(folder, "exit").exists():
            time.sleep(POLL_SECONDS)

    hold_tower(lambda _: not Path(folder, "go").exists())
    Scheduler.add = fatal_add
    run.EXIT_SECONDS = 200
    run.FAULT_DRAIN_SECONDS = 200


def fixed_transcript(is_held=True):
    """Gives every recording the same words, once it has been decoded as usual. In English the
    second of its lines may be held back.
    """

    def stream(self, audio, options, interrupt):
        for start, text in ((0, " Hello <b>there</b>."), (61.5, f" In {options.language}.")):
            if start and options.language == "en" and is_held:
                pause(600, interrupt)
            segment = Segment(start=start, end=start + 1, text=text, tokens=[])
            yield WindowResult([segment], "en", start)

    Transcriber.stream = stream
