"""Servers whose models say what the page's tests need."""

import contextlib
import socket

from support.server.serving import serve

HELD = 96  # The tower never finishes a picture of this height.
TABLE = "# Title\n\n<table><tr><th>Name</th><th>Size</th></tr><tr><td>a</td><td>4</td></tr></table>"
DOCTAGS = (
    "<doctag><section_header_level_1>Costs</section_header_level_1>"
    "<text>Use <script>x</script> here.</text>"
    "<otsl><ched>Name<ched>Size<nl><fcel>a<fcel>4<nl></otsl></doctag>"
)
# To "Say X" the model says X. "Fill" goes on until the context is full, and "A story" does so very
# slowly. Anything else gets "Fine.", or a page's text.
SCRIPT = f"""
import dataclasses, time
from glisk import StructuredOutputsParams
from glisk.models import prompts
from glisk.models.runner import LocalModelRunner
from glisk.runtime.runtime import Runtime
prepare, forward, encode = Runtime.prepare, LocalModelRunner.forward, LocalModelRunner.encode
PAGES = {{prompts.DEFAULT_OCR_PROMPT.prompt: {TABLE!r}, transcription.DOCTAGS.prompt: {DOCTAGS!r}}}
story_steps = None

def scripted(self, request, interrupt):
    global story_steps
    content = request.given.turns[-1].content
    text = content if isinstance(content, str) else content[-1]
    story_steps = 0 if text == "A story" else None
    wanted = dict(choice=[text[4:] if text[:4] == "Say " else PAGES.get(text, "Fine.")])
    if text in ("A story", "Fill"):
        wanted = dict(regex="(la ){{1000}}")
    wanted = StructuredOutputsParams(**wanted)
    request.params = dataclasses.replace(request.params, structured_outputs=wanted)
    return prepare(self, request, interrupt)

def slow_forward(*args):
    global story_steps
    if (steps := story_steps) is not None:
        story_steps = steps + 1
        time.sleep(0.3 * (steps > 8))
    return forward(*args)

def held_encode(self, encoder, pieces, adapter=None):
    while any(pixels.shape[1] == {HELD} for pixels in pieces):
        time.sleep(0.005)
        yield
    return (yield from encode(self, encoder, pieces, adapter))

Runtime.prepare = scripted
LocalModelRunner.forward, LocalModelRunner.encode = slow_forward, held_encode
"""
AS_DOCUMENT_MODEL = """
from glisk.inputs.processor import InputProcessor
InputProcessor.ocr_prompt = transcription.DOCTAGS
"""
CONTEXT = 1024


def scripted(tiny, *flags, more="", **options):
    fixed = "--served-model-name", "tiny", "--max-model-len", CONTEXT, "--no-speculation"
    return serve(tiny("qwen3_vl"), *fixed, "--threads", 1, *flags, before=SCRIPT + more, **options)


@contextlib.contextmanager
def reserved_port():
    """Yields a port that refuses connections, and that only a server which names it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
