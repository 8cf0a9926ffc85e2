"""Uses a model on both sides of a fork: python -m support.media.forking MODEL"""

import os
import sys

import psutil
import pytest

from glisk import LLM, EngineError, SamplingParams
from support.media.visual import encoded, picture, shown, user

if __name__ == "__main__":
    half = psutil.virtual_memory().available // 2  # Unused caches do not count against a fork.
    llm, *others = (LLM(sys.argv[1], device="cpu", kv_cache_memory_bytes=half) for _ in range(4))
    content = encoded(picture(9, 9))
    shown(content)
    if os.fork() == 0:
        with pytest.raises(EngineError, match="before the process forked"):
            llm.chat(user("a"))
        os._exit(shown(content).shape != (9, 9, 3))
    assert os.wait()[1] == 0
    assert llm.chat(user(content), SamplingParams(max_tokens=1))[0].finished
