"""Gemma 4's decoder: two head sizes, shared KV caches, per-layer embeddings, and experts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from glisk.backends.ops import Tensor
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig, RowInputs
from glisk.models.families.gemma import gemma3, gemma4_audio, gemma4_gguf, gemma4_vision
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.attention import AttentionSpec
from glisk.models.layers.decoder_layer import Mlp, add_projection
from glisk.models.layers.experts import load_experts, load_router
from glisk.models.layers.rotary import decoder_rotary
from glisk.models.loader import WeightLoader, activation_named, table_source
from glisk.models.processor import Processor
from glisk.prompt.prompt import AUDIO, VISION
from glisk.utils.types import Json

TEXT_DEFAULTS: Json = {
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1_000_000,
        },
    },
}
FULL_EVERY = 6


def _full_layer_settings(text: Json) -> Json:
    """Returns how full layers differ, whether as published or as transformers saves it."""
    if saved := text.get("per_layer_config"):
        return dict(next(iter(saved.values())))
    own = {"head_dim": text["global_head_dim"]}
    if text.get("attention_k_eq_v") and text.get("num_global_key_value_heads"):
        own["num_key_value_heads"] = text["num_global_key_value_heads"]
    return own


def _layer_specs(text: Json) -> list[AttentionSpec]:
    def spec(settings: Json, kind: str) -> AttentionSpec:
        rotary = decoder_rotary(text["rope_parameters"][kind], settings["head_dim"])
        return replace(llama.attention_spec(settings, "llama", rotary), scale=1, norms_values=True)

    full = spec(text | _full_layer_settings(text), "full_attention")
    full = replace(full, bidirectional=False, keys_are_values=bool(text.get("attention_k_eq_v")))
    sliding = replace(spec(text, "sliding_attention"), window=text["sliding_window"])
    specs = llama.hybrid_specs(text, full, sliding, FULL_EVERY)
    specs[-1] = full
    owners = text["num_hidden_layers"] - text["num_kv_shared_layers"]
    return [replace(spec, owns_cache=index < owners) for index, spec in enumerate(specs)]


class PerLayerEmbeddings:
    """Gemma 4's `LayerInputs`. A token of media uses the padding token's embeddings."""

    def __init__(self, text: Json, load: WeightLoader, config: DecoderConfig) -> None:
        self._ops = load.ops
        self._size = text["hidden_size_per_layer_input"]
        self._pad_id = text["pad_token_id"]
        width = len(config.layers) * self._size
        rows = text["vocab_size_per_layer_input"]
        table = load.take("embed_tokens_per_layer.weight", rows, width)
        self._table = load.ops.load_table(table_source(table), None)
        outputs = {"per_layer_model_projection": width}
        self._projection = load.linear(outputs, config.hidden_size, bias=False)
        self._norm = config.load_norm(load, "per_layer_projection_norm", self._size)

    def lookup(self, token_ids: Sequence[int], media_rows: Sequence[slice]) -> Tensor:
        ids = np.array(token_ids)
        for rows in media_rows:
            ids[rows] = self._pad_id
        return self._ops.lookup(self._table, ids.tolist(), self._size**0.5)

    def add_projection(self, x: Tensor, looked_up: Tensor) -> None:
        ops = self._ops
        projected = ops.linear(x, self._projection)
        ops.scale(projected, x.shape[1] ** -0.5)
        for start in range(0, projected.shape[1], self._size):
            columns = slice(start, start + self._size)
            ops.norm(projected[:, columns], self._norm, add_to=looked_up[:, columns])
        ops.scale(looked_up, 0.5**0.5)


class MlpAndExperts:
    """A `FeedForward` of two branches, each between its own norms."""

    def __init__(self, text: Json, load: WeightLoader, config: DecoderConfig) -> None:
        self._ops = load.ops
        self._shard = config.shard
        size = config.hidden_size
        count = text["num_experts"]
        norms = replace(config.norms, after_mlp="post_feedforward_layernorm_1")
        self._mlp = Mlp(load, replace(config, norms=norms))
        gains = load.take("router.scale", size).floats() * np.float32(size**-0.5)
        self._router_norm = load.ops.load_norm(gains, None, config.eps, layer_norm=False)
        self._router = load_router(load, "router.proj", count, config)
        normed = config.after_norm(load, "pre_feedforward_layernorm_2")
        width, top_k = text["moe_intermediate_size"], text["top_k_experts"]
        scales = load.take("router.per_expert_scale", count).floats()
        self._experts = load_experts(normed, config, width, range(count), top_k, gains=scales)
        self._input_norm = config.load_norm(load, "pre_feedforward_layernorm_2")
        self._output_norm = config.load_norm(load, "post_feedforward_layernorm_2")
        self._last_norm = config.load_norm(load, "post_feedforward_layernorm")

    def add(self, x: Tensor, rows: RowInputs) -> None:
        ops = self._ops
        both = self._mlp.result(x)
        logits = ops.linear(x, self._router, norm=self._router_norm)
        sums = ops.zeros(*x.shape)
        ops.add_experts(ops.norm(x, self._input_norm), logits, self._experts, sums)
        ops.norm(self._shard.all_reduce(sums), self._output_norm, add_to=both)
        ops.norm(both, self._last_norm, add_to=x)


class EmbeddingGate:
    """Adds a layer's own embedding to the residual, which gates it."""

    def __init__(self, load: WeightLoader, config: DecoderConfig, size: int, index: int) -> None:
        self._ops = load.ops
        self._activation = config.activation
        self._columns = slice(index * size, (index + 1) * size)
        self._gate = load.linear({"per_layer_input_gate": size}, config.hidden_size, bias=False)
        self._out = load.linear({"per_layer_projection": config.hidden_size}, size, bias=False)
        self._norm = config.load_norm(load, "post_per_layer_input_norm")

    def add(self, x: Tensor, layer_inputs: Tensor) -> None:
        gated = self._ops.linear(x, self._gate, activation=self._activation)
        self._ops.multiply(gated, layer_inputs[:, self._columns])
        add_projection(self._ops, x, gated, self._out, self._norm)


class Gemma4FeedForward:
    """The MLP and any experts, then any per-layer embedding, then a factor on the residual."""

    def __init__(self, text: Json, load: WeightLoader, config: DecoderConfig, index: int) -> None:
        self._ops = load.ops
        if text.get("use_double_wide_mlp") and not config.layers[index].owns_cache:
            config = replace(config, intermediate_size=2 * config.intermediate_size)
        has_experts = text.get("enable_moe_block")
        self._mlp = MlpAndExperts(text, load, config) if has_experts else Mlp(load, config)
        size = text["hidden_size_per_layer_input"]
        self._embedding = EmbeddingGate(load, config, size, index) if size else None
        self._factor = load.number("layer_scalar")

    def add(self, x: Tensor, rows: RowInputs) -> None:
        self._mlp.add(x, rows)
        if self._embedding and rows.layer_inputs is not None:
            self._embedding.add(x, rows.layer_inputs)
        self._ops.scale(x, self._factor)


def decoder_config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config)
    if text.get("use_bidirectional_attention") == "all":
        raise ModelError("Gemma 4 with two-way attention on all tokens is not supported")
    has_layer_inputs = text["hidden_size_per_layer_input"]
    return replace(
        llama.decoder_config(text, "llama", _layer_specs(text)),
        activation=activation_named(text["hidden_activation"]),
        embedding_scale=text["hidden_size"] ** 0.5,
        norms=gemma3.NORMS,
        logit_cap=text.get("final_logit_softcapping"),
        load_feed_forward=partial(Gemma4FeedForward, text),
        load_layer_inputs=partial(PerLayerEmbeddings, text) if has_layer_inputs else None,
    )


TEXT_FAMILY = Family(Processor, decoder_config, gguf=gemma4_gguf.SUPPORT)
FAMILY = Family(
    gemma4_audio.processor_for,
    decoder_config,
    encoders={VISION: gemma4_vision.load_tower, AUDIO: gemma4_audio.load_tower},
)
