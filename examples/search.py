"""Searches by text the vectors that `glisk batch --embed` wrote.

glisk batch notes/ --embed --model sentence-transformers/all-MiniLM-L6-v2 --output vectors.jsonl
python examples/search.py vectors.jsonl "when is the boiler serviced?"

With Qwen/Qwen3-VL-Embedding-2B as the model, the folder may have pictures, PDFs and clips too.
"""

import json
import sys
from pathlib import Path

import numpy as np

from glisk import LLM

vectors, question = sys.argv[1:]
job = json.loads(Path(f"{vectors}.job.json").read_text(encoding="utf-8"))["job"]
with Path(vectors).open(encoding="utf-8") as lines:
    rows = [row for row in map(json.loads, lines) if "embedding" in row]

with LLM(job["model"], runner="pooling") as llm:
    query = np.array(llm.embed(question)[0].outputs.embedding)

matrix = np.array([row["embedding"] for row in rows])
cosines = matrix @ query / np.linalg.norm(matrix, axis=1) / np.linalg.norm(query)
for index in np.argsort(-cosines)[:5]:
    print(f"{cosines[index]:.3f}", rows[index]["file"], rows[index].get("page", ""))
