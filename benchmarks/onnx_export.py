"""Writes the default embedders for ONNX Runtime, in float32 and with its dynamic int8.

    python benchmarks/onnx_export.py FOLDER

It needs the packages onnx and onnxruntime.
"""

import sys
from pathlib import Path

import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel

from glisk.config.defaults import EMBEDDING_MODEL, TEXT_EMBEDDING_MODEL


class Part(torch.nn.Module):
    def __init__(self, model, names, output):
        super().__init__()
        self.model, self.names, self.output = model, names, output

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.output]


def export(model, inputs, output, axes, path):
    torch.onnx.export(
        Part(model, list(inputs), output).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamic_axes=dict.fromkeys(inputs, axes),
        dynamo=False,
    )
    quantize_dynamic(path, path.with_stem(f"{path.stem}_int8"), op_types_to_quantize=["MatMul"])


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    tower = AutoModel.from_pretrained(EMBEDDING_MODEL, attn_implementation="eager").vision_model
    pixels = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    export(tower, pixels, "pooler_output", {0: "batch"}, folder / "pictures.onnx")
    bert = AutoModel.from_pretrained(TEXT_EMBEDDING_MODEL, attn_implementation="eager")
    ids = torch.tensor([[101, 102, 0], [101, 2000, 102]])
    texts = {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": 0 * ids}
    export(bert, texts, "last_hidden_state", {0: "batch", 1: "length"}, folder / "texts.onnx")
