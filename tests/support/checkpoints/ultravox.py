"""A tiny Ultravox, and its oracle. transformers has none, so that is composed of its Whisper
encoder and its Llama, with the projector written here.
"""

import json
from dataclasses import replace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from glisk.debug.verification import Answer, AudioCase
from support.checkpoints import families, tiny
from support.checkpoints.audio_families import RATE, WHISPER_TOWER
from support.checkpoints.oracle import Oracle

STACK = 8
MIDDLE = 40
WHISPER = WHISPER_TOWER | {"model_type": "whisper", "decoder_layers": 1, "decoder_ffn_dim": 8}
WHISPER |= {"decoder_attention_heads": 2, "vocab_size": 8, "pad_token_id": 0}
PROJECTOR = "multi_modal_projector."


def write(text_folder, out, *, whole):
    """If `whole`, an early version that holds all tensors. Otherwise a late one, which holds its
    projector and one tensor of the tower, and names the models that have the rest.
    """
    whisper = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**WHISPER))
    tiny.randomize(whisper, seed=0)
    tower = {f"audio_tower.{k}": v for k, v in whisper.model.encoder.state_dict().items()}
    stacked, width = STACK * WHISPER["d_model"], families.TEXT["hidden_size"]
    shapes = {"ln_pre": [stacked], "linear_1": [2 * MIDDLE, stacked], "linear_2": [width, MIDDLE]}
    shapes |= {"ln_post": [width]} if whole else {"ln_mid": [MIDDLE]}
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        value = torch.randn(shape, generator=random)
        is_norm = len(shape) == 1
        tensors[f"{PROJECTOR}{name}.weight"] = 1 + value / 5 if is_norm else value / shape[1] ** 0.5
    config = {"model_type": "ultravox", "hidden_size": 2 * MIDDLE, "stack_factor": STACK}
    if whole:
        text = load_file(text_folder / "model.safetensors")
        tensors |= tower | {f"language_model.{name}": value for name, value in text.items()}
        config |= {"text_config": json.loads((text_folder / "config.json").read_text())}
        config |= {"audio_config": WHISPER}
    else:
        whisper.save_pretrained(out / "whisper")
        tensors["audio_tower.conv1.bias"] = tower["audio_tower.conv1.bias"] + 0.5
        config |= {"text_model_id": str(text_folder), "audio_model_id": str(out / "whisper")}
        config |= {"projector_ln_mid": True}
    save_file(tensors, out / "model.safetensors")
    family = families.FAMILIES["llama"]()
    tiny.write_settings(replace(family, files=family.files | {"config": config}), out)


class UltravoxOracle:
    def __init__(self, text_folder, folder):
        self.text = Oracle(text_folder)
        self.tensors = load_file(folder / "model.safetensors")
        if (folder / "whisper").exists():
            named = load_file(folder / "whisper" / "model.safetensors")
            named = {k.replace("model.encoder.", "audio_tower."): v for k, v in named.items()}
            self.tensors = named | self.tensors

    @torch.no_grad()
    def answer(self, parts, steps):
        tokenizer = self.text.processor
        audios = [self.embed(part.samples) for part in parts if isinstance(part, AudioCase)]
        texts = iter(tokenizer.pad_token * len(rows) for rows in audios)
        text = "".join(part if isinstance(part, str) else next(texts) for part in parts)
        ids = self.text.inputs([text])["input_ids"]
        is_audio = ids == tokenizer.pad_token_id
        embeddings = self.text.model.get_input_embeddings()(ids)
        embeddings[is_audio] = torch.cat(audios)
        output = self.text.model.generate(
            inputs_embeds=embeddings,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=steps,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids[is_audio] = tokenizer.eos_token_id
        logprobs = torch.cat(output.logits).log_softmax(-1).numpy()
        return Answer(ids[0].tolist(), output.sequences[0].tolist(), logprobs)

    def embed(self, samples):
        """The audio must have an even number of frames, as transformers' encoder requires."""
        extractor = transformers.WhisperFeatureExtractor(WHISPER["num_mel_bins"])
        samples = np.pad(samples, (0, -len(samples) % extractor.hop_length))
        options = {"padding": "longest", "truncation": False, "return_tensors": "pt"}
        features = extractor(samples, sampling_rate=RATE, **options)["input_features"]
        pieces = features.split(2 * WHISPER["max_source_positions"], dim=2)
        return torch.cat([self.project(self.encode(piece)) for piece in pieces])

    def encode(self, features):
        rows = features.shape[2] // 2
        config = transformers.WhisperConfig(**WHISPER | {"max_source_positions": rows})
        encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config).eval()
        state = {name: self.tensors[f"audio_tower.{name}"] for name in encoder.state_dict()}
        state["embed_positions.weight"] = state["embed_positions.weight"][:rows]
        encoder.load_state_dict(state)
        return encoder(features).last_hidden_state[0]

    def project(self, x):
        x = functional.pad(x, (0, 0, 0, -len(x) % STACK)).reshape(-1, STACK * x.shape[1])
        values, gates = self.linear("linear_1", self.norm("ln_pre", x)).chunk(2, dim=1)
        hidden = self.norm("ln_mid", values * functional.silu(gates))
        return self.norm("ln_post", self.linear("linear_2", hidden))

    def linear(self, name, x):
        return x @ self.tensors[f"{PROJECTOR}{name}.weight"].T

    def norm(self, name, x):
        weight = self.tensors.get(f"{PROJECTOR}{name}.weight")
        return x if weight is None else functional.rms_norm(x, weight.shape, weight, 1e-6)
