"""What each item of a job costs the command, and the network between it and a node.

    python tests/support/cluster/hosts.py python benchmarks/wire.py PHOTOS PDF RECORDING

It builds a head and a node from namespaces, with tiny models. Each job runs on few items and on
many, and the figures are the differences, so that starting counts for nothing. Processor time is
that of the command, its workers and the head's daemons.
"""

import argparse
import re
import shutil
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import pypdfium2
from huggingface_hub import hf_hub_download

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import dual_encoders, tiny
from support.checkpoints.families import FAMILIES
from support.cluster.manual import ADDRESS_FLAG, cluster_with

from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits

SEEING, HEARING = "--model /mnt/models/seeing", "--model /mnt/models/hearing"
MATCHING = "--model /mnt/models/matching --text-model /mnt/models/matching"


def photos(given, folder, count):
    own = sorted(given.photos.glob("*.jpg"))
    for number in range(count):  # Bytes after a JPEG's end make each file another.
        (folder / f"{number}.jpg").write_bytes(own[number % len(own)].read_bytes() + b"%d" % number)


def pages(given, folder, count):
    source, joined = pypdfium2.PdfDocument(given.pdf), pypdfium2.PdfDocument.new()
    while len(joined) < count:
        joined.import_pages(source, range(min(len(source), count - len(joined))))
    joined.save(folder / "long.pdf")


def minutes(given, folder, count):
    samples = files.open_audio(Blob(given.recording), MediaLimits()).read()
    with wave.open(str(folder / "long.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((np.resize(samples, count * 60 * 16000) * 32000).astype("<i2").tobytes())


JOBS = [
    (f"batch {{0}} -p What? --max-tokens 16 {SEEING} -o {{0}}.jsonl", photos, 50, 1050),
    (f"search {{0}} {MATCHING}", photos, 50, 1050),
    (f"convert {{0}} --max-tokens 4 {SEEING} -o {{0}}.md", pages, 16, 80),
    (f"transcribe {{0}}/long.wav --language en {HEARING} -o {{0}}.txt", minutes, 1, 11),
]


def daemons_seconds(host):
    return sum(sum(each.cpu_times()[:2]) for each in host.processes(""))


def cost(head, line):
    """Returns the bytes received and sent, and the processor's seconds."""
    before = np.array([*head.wire_bytes, daemons_seconds(head)])
    said = head.run(f"glisk {line} {ADDRESS_FLAG} --replicas 1 || [ $? = 3 ]; times")
    user, system = re.findall(r"(\d+)m([\d.]+)s", said)[-2:]
    own = sum(60 * int(whole) + float(part) for whole, part in (user, system))
    return np.array([*head.wire_bytes, daemons_seconds(head) + own]) - before


def main(given):
    with tempfile.TemporaryDirectory() as scratch:
        models = {name: Path(scratch, name) for name in ("seeing", "matching")}
        tiny.write(FAMILIES["smolvlm"](), models["seeing"])
        dual_encoders.write("siglip", models["matching"])
        whisper = hf_hub_download("openai/whisper-tiny", "config.json", local_files_only=True)
        models["hearing"] = Path(whisper).parent
        with cluster_with(models) as cluster:
            cluster.join("first", 2)
            for number, (line, make, few, many) in enumerate(JOBS):
                costs = []
                for count in (few, many):
                    folder = cluster.head.work / f"job{number}-{count}"
                    folder.mkdir()
                    make(given, folder, count)
                    size = sum(path.stat().st_size for path in folder.iterdir())
                    costs.append(np.array([size, *cost(cluster.head, line.format(folder.name))]))
                    shutil.rmtree(folder)
                size, received, sent, seconds = (costs[1] - costs[0]) / (many - few) / 1000
                print(
                    f"{line.split()[0]}, for each of its {make.__name__}: {size:.0f} kB on disk, "
                    f"{sent:.0f} kB sent, {received:.1f} kB received, {seconds * 1e6:.1f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("photos", "pdf", "recording"):
        parser.add_argument(name, type=Path)
    main(parser.parse_args())
