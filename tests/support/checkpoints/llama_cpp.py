"""Runs llama.cpp's own converter: python llama_cpp.py SOURCE FOLDER...

Each FOLDER gets model.gguf and, if it has a tower, mmproj.gguf, in the type that its name ends in.
It is a process of its own, because the converter brings its own copy of the `gguf` package.
"""

import os
import runpy
import sys
from pathlib import Path

SOURCE = Path(os.environ.get("LLAMA_CPP") or Path(sys.prefix) / "llama.cpp")

if __name__ == "__main__":
    source, *folders = map(Path, sys.argv[1:])
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    from conversion import get_model_class
    from conversion.base import TextModel

    # It knows real tokenizers by a hash. The tiny ones merge too little for the choice to matter.
    known = TextModel.get_vocab_base_pre
    TextModel.get_vocab_base_pre = lambda m, t: "qwen2" if len(t.vocab) < 1000 else known(m, t)
    for name in ("Gemma4ForCausalLM", "Glm4ForCausalLM", "PaddleOCRVLForConditionalGeneration"):
        get_model_class(name).set_vocab = TextModel._set_vocab_gpt2  # Theirs want the real kind.
    for folder in folders:
        takes_images = "vision_config" in (folder / "config.json").read_text()
        for name, flags in [("model", []), ("mmproj", ["--mmproj"])][: 1 + takes_images]:
            out = [
                "--outfile",
                str(folder / f"{name}.gguf"),
                "--outtype",
                folder.name.split("-")[-1],
            ]
            sys.argv = ["convert", str(folder), *out, *flags]
            runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
