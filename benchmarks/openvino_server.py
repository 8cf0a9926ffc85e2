"""Serves OpenVINO to race.py, which needs only streamed chat completions of an exact length.

    python benchmarks/openvino_server.py export MODEL FOLDER
    python benchmarks/openvino_server.py {genai,optimum} FOLDER PORT

It needs optimum-intel, nncf and openvino-genai, in an environment of their own. `genai` is the C++
pipeline, on a folder from `optimum-cli export openvino --weight-format int8`. It does not take
SmolVLM, so `optimum` runs that, on a folder from `export`, whose tower is statically quantised.
That keeps no cache, and batches only requests that arrive together.
"""

import base64
import io
import itertools
import json
import queue
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import openvino
from PIL import Image
from transformers import AutoProcessor

GATHER_SECONDS = 0.05  # After a second request, how long optimum waits for the rest of a batch.
waiting = queue.SimpleQueue()


@dataclass
class Request:
    text: str
    images: list
    tokens: int
    generated: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)


def inputs_for(processor, requests):
    prompts = []
    for request in requests:
        parts = [{"type": "image"}] * len(request.images) + [{"type": "text", "text": request.text}]
        turn = {"role": "user", "content": parts}
        prompts.append(processor.apply_chat_template([turn], add_generation_prompt=True))
    images = [request.images for request in requests] if requests[0].images else None
    return processor(text=prompts, images=images, return_tensors="pt", padding=True)


def export(name, folder):
    import nncf
    import torch
    from optimum.intel import OVModelForVisualCausalLM as Model
    from race import new_photo

    processor = AutoProcessor.from_pretrained(name)
    processor.save_pretrained(folder)
    Model.from_pretrained(name, export=True, load_in_8bit=True, compile=False).save_pretrained(
        folder
    )
    exact = Model.from_pretrained(name, export=True, load_in_8bit=False, compile=False)
    tiles = inputs_for(processor, [Request("", [new_photo(0)], 1)])["pixel_values"][0]
    fixed = {
        "patch_attention_mask": torch.ones(1, 32, 32, dtype=bool),
        "patch_position_ids": torch.arange(1024)[None],
    }
    samples = nncf.Dataset([fixed | {"pixel_values": tile[None]} for tile in tiles[::4]])
    kind = nncf.ModelType.TRANSFORMER
    tower = nncf.quantize(exact.vision_embeddings.model, samples, model_type=kind, subset_size=4)
    openvino.save_model(tower, Path(folder) / "openvino_vision_embeddings_model.xml")


@dataclass
class Streamer:
    batch: list

    def put(self, ids):
        if ids.ndim == 1:  # The prompts come first, as a matrix.
            for request, token in zip(self.batch, ids.tolist(), strict=True):
                request.generated.put(token)

    def end(self):
        pass


def run_optimum(folder, processor):
    from optimum.intel import OVModelForVisualCausalLM

    model = OVModelForVisualCausalLM.from_pretrained(folder)
    while True:
        batch = [waiting.get()]
        time.sleep(GATHER_SECONDS / 5)
        while not waiting.empty():
            time.sleep(GATHER_SECONDS)
            batch += [waiting.get() for _ in range(waiting.qsize())]
        length = dict.fromkeys(["min_new_tokens", "max_new_tokens"], batch[0].tokens)
        inputs = inputs_for(processor, batch)
        model.generate(**inputs, **length, do_sample=False, streamer=Streamer(batch))


def run_genai(folder, _):
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
    numbers = itertools.count()
    running = []
    while True:
        while not (running and waiting.empty()):
            request = waiting.get()
            config = genai.GenerationConfig(max_new_tokens=request.tokens, ignore_eos=True)
            images = [openvino.Tensor(np.array(image)[None]) for image in request.images]
            handle = pipeline.add_request(next(numbers), request.text, images, config)
            running.append((request, handle))
        pipeline.step()
        for request, handle in running:
            while handle.can_read():
                for output in handle.read().values():
                    for token in output.generated_ids:
                        request.generated.put(token)
        running = [
            pair for pair in running if pair[1].get_status() == genai.GenerationStatus.RUNNING
        ]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self):
        self.send_response(200)
        self.end_headers()

    def send_event(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def do_GET(self):
        self.begin()
        self.wfile.write(json.dumps({"data": [{"id": "openvino"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *pictures, text = body["messages"][0]["content"]
        files = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in pictures)
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        request = Request(text["text"], images, body["max_tokens"])
        waiting.put(request)
        self.begin()
        for _ in range(request.tokens):
            self.send_event({"choices": [{"delta": {"content": str(request.generated.get())}}]})
        prompt_tokens = inputs_for(self.server.processor, [request])["input_ids"].shape[1]
        self.send_event(
            {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": request.tokens}}
        )


def serve(run, folder, port):
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    server.processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run(folder, AutoProcessor.from_pretrained(folder, padding_side="left"))


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "export":
        export(*arguments)
    else:
        serve({"genai": run_genai, "optimum": run_optimum}[command], *arguments)
