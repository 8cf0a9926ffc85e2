"""Peak memory of `glisk batch` and `glisk convert` on ten times the input, which is to be level.

Needs the `test` extra, and Linux. Name a command to measure only that one.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import tiny
from support.checkpoints.families import FAMILIES
from support.media.visual import picture, text_pdf

REPORTING = "import glisk.cli; glisk.cli.main(); print(open('/proc/self/status').read())"


def batch(folder):
    """Yields the name and the arguments of each job."""
    pictures = folder / "pictures"
    pictures.mkdir()
    for first, count in ((0, 500), (500, 5000)):
        for seed in range(first, count):
            picture(100 + seed % 60, 90 + seed % 47, seed).save(pictures / f"{seed}.jpg")
        yield f"{count} pictures", [pictures, "--prompt", "What?", "-o", folder / f"{count}.csv"]


def convert(folder):
    """Yields the name and the arguments of each job."""
    for count in (100, 1000):
        pdf = folder / f"{count}.pdf"
        pdf.write_bytes(text_pdf([f"Page {number} of {count}" for number in range(count)]))
        yield f"{count} pages", [pdf, "--max-image-tokens", "64", "-o", pdf.with_suffix(".md")]


def peak_megabytes(*command):
    """Also prints the command's last line, which sums its work up."""
    program = [sys.executable, "-c", REPORTING, *command]
    done = subprocess.run(program, capture_output=True, text=True, check=True)
    print(done.stderr.splitlines()[-1])
    return int(done.stdout.partition("VmHWM:")[2].split()[0]) / 1000


if __name__ == "__main__":
    jobs = {"batch": batch, "convert": convert}
    with tempfile.TemporaryDirectory() as name:
        model = Path(name, "model")
        tiny.write(FAMILIES["qwen3_vl"](), model)
        for command in sys.argv[1:] or jobs:
            for size, arguments in jobs[command](Path(name)):
                peak = peak_megabytes(command, *arguments, "--model", model, "--max-tokens", "4")
                print(f"{command}, {size}: {peak:.1f} MB")
