"""Servers whose models say what the page's tests need."""

import contextlib
import dataclasses
import socket
import time

from glisk import StructuredOutputsParams
from glisk.inputs.processor import InputProcessor
from glisk.models import prompts
from glisk.models.runner import LocalModelRunner
from glisk.runtime.runtime import Runtime
from glisk.tasks.documents.model import scans
from glisk.tasks.documents.model.asking import Asker
from glisk.utils.interrupts import pause
from support.server.patches import HELD, hold_tall_images
from support.server.serving import serve

TABLE = "# Title\n\n<table><tr><th>Name</th><th>Size</th></tr><tr><td>a</td><td>4</td></tr></table>"
DOCTAGS = (
    "<doctag><section_header_level_1>Costs</section_header_level_1>"
    "<text>Use <script>x</script> here.</text>"
    "<otsl><ched>Name<ched>Size<nl><fcel>a<fcel>4<nl></otsl></doctag>"
)
PAGES = {prompts.DEFAULT_OCR_PROMPT.prompt: TABLE, prompts.DOCTAGS.prompt: DOCTAGS}
CONTEXT = 1024


def script_answers(holds=True):
    """Decides what the model says. To "Say X" it says X. "Fill" goes on until the context is full,
    and "A story" does so very slowly. Anything else gets "Fine.", or a page's text.
    """
    prepare, forward = Runtime.prepare, LocalModelRunner.forward
    story_steps = None

    def scripted_prepare(self, request, interrupt):
        nonlocal story_steps
        content = request.given.turns[-1].content
        text = content if isinstance(content, str) else content[-1]
        story_steps = 0 if text == "A story" else None
        answer = text[4:] if text[:4] == "Say " else PAGES.get(text, "Fine.")
        wanted = StructuredOutputsParams(choice=[answer])
        if text in ("A story", "Fill"):
            wanted = StructuredOutputsParams(regex="(la ){1000}")
        request.params = dataclasses.replace(request.params, structured_outputs=wanted)
        return prepare(self, request, interrupt)

    def slow_forward(*arguments):
        nonlocal story_steps
        if (steps := story_steps) is not None:
            story_steps = steps + 1
            time.sleep(0.3 * (steps > 8))
        return forward(*arguments)

    Runtime.prepare = scripted_prepare
    LocalModelRunner.forward = slow_forward
    scans.SURE = scans.LEGIBLE = 0  # Its answers are forced, so it is sure of none.
    if holds:
        hold_tall_images()


def script_document_model(holds=True):
    """If it `holds`, a page of the height `HELD` is never read."""
    script_answers(holds=False)
    InputProcessor.ocr_prompt = prompts.DOCTAGS
    read = Asker.read

    def held_read(asker, view, *rest, **options):
        if holds and view.image.height == HELD:
            pause(600, asker.interrupt)
        return read(asker, view, *rest, **options)

    Asker.read = held_read


def scripted(tiny, *flags, patch=script_answers, **options):
    fixed = "--served-model-name", "tiny", "--max-model-len", CONTEXT, "--no-speculation"
    return serve(tiny("qwen3_vl"), *fixed, "--threads", 1, *flags, patch=patch, **options)


@contextlib.contextmanager
def reserved_port():
    """Yields a port that refuses connections, and that only a server which names it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
