"""Peak memory of `glisk batch` over 500 and 5,000 different pictures, which is to be level.

Needs the `test` extra, and Linux.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.families import FAMILIES
from support.media import picture

REPORTING = "import glisk.cli; glisk.cli.main(); print(open('/proc/self/status').read())"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        model, pictures = Path(name, "model"), Path(name, "pictures")
        tiny.write(FAMILIES["qwen3_vl"](), model)
        pictures.mkdir()
        for first, count in ((0, 500), (500, 5000)):
            for seed in range(first, count):
                picture(100 + seed % 60, 90 + seed % 47, seed).save(pictures / f"{seed}.jpg")
            flags = ["--model", model, "--prompt", "What?", "--max-tokens", "4"]
            command = ["batch", pictures, "--output", Path(name, f"{count}.csv"), *flags]
            status = subprocess.check_output([sys.executable, "-c", REPORTING, *command], text=True)
            print(f"{count} inputs: {int(status.partition('VmHWM:')[2].split()[0]) / 1000:.1f} MB")
