"""The tiny checkpoints of audio models. Each is written once in a process."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from support.checkpoints import audio_families, families, tiny, ultravox, whisper


@functools.cache
def audio_model(name):
    """Returns the folder of one of `audio_families.FAMILIES`, an Ultravox, its "llama", or
    "whisper".
    """
    folder = Path(tempfile.mkdtemp(prefix=f"glisk-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if name == "llama":
        tiny.write(families.FAMILIES[name](), folder)
    elif name == "whisper":
        whisper.write(folder)
    elif name.endswith("ultravox"):
        ultravox.write(audio_model("llama"), folder, whole=name == "early_ultravox")
    else:
        audio_families.write(name, folder)
    return folder
