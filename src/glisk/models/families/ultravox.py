"""Ultravox: Whisper's encoder and a projector before a text model. A checkpoint may hold only what
was trained, and name the models that have the rest.
"""

import math
from collections.abc import Generator

import numpy as np

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation
from glisk.checkpoint import hub
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.safetensors import require_readable
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError
from glisk.media.audio import Samples
from glisk.models.audio import whisper
from glisk.models.audio.features import HOP_LENGTH, log_mel, runs_of
from glisk.models.audio.layers import project, with_zero_rows
from glisk.models.config import DecoderConfig
from glisk.models.encoder import SerialEncoder
from glisk.models.families.gemma import gemma3
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.processor import ProcessedMedia, Processor, audio_layout
from glisk.models.prompts import DEFAULT_ASR_PROMPT
from glisk.prompt.prompt import AUDIO
from glisk.utils.types import Floats, Json

AUDIO_TOKEN = "<|audio|>"
EPS = 1e-6
DEFAULTS: Json = {"hidden_size": 4096, "stack_factor": 8, "projector_act": "swiglu"}
# Of Whisper's config, which omits what equals these.
AUDIO_DEFAULTS: Json = {
    "num_mel_bins": 80,
    "d_model": 384,
    "encoder_layers": 4,
    "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "max_source_positions": 1500,
}
TEXT_FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], llama.FAMILY),
    **dict.fromkeys(["gemma3", "gemma3_text"], gemma3.TEXT_FAMILY),
}
TEXT = "language_model."
TOWER = "audio_tower."


def _named_model(config: Json, part: str, *, weights: bool) -> Checkpoint:
    """Finds or downloads the "text" or "audio" model that the config names."""
    key = f"{part}_model_id"
    try:
        checkpoint = Checkpoint(hub.locate(config[key], None, lambda _: None, weights=weights))
    except ModelError as error:
        raise ModelError(
            f"this model needs the one that its {key} names (--hf-overrides can name a copy): "
            f"{error}"
        ) from error
    require_readable(checkpoint.config)
    return checkpoint


def _section(config: Json, part: str) -> Json:
    """Returns the config of the "text" or "audio" model, whether it is named or included."""
    if config.get(f"{part}_model_id"):
        return _named_model(config, part, weights=False).config
    return dict(config[f"{part}_config"])


def _open_tensors(checkpoint: Checkpoint) -> Tensors:
    """Opens the checkpoint's tensors, with those that it leaves to the models that it names."""
    config = checkpoint.config
    tensors = checkpoint.tensors()
    if config.get("text_model_id") and f"{TEXT}model.embed_tokens.weight" not in tensors:
        text = _named_model(config, "text", weights=True).tensors()
        is_nested = f"{TEXT}model.embed_tokens.weight" in text  # Beside a vision tower.
        tensors = tensors.filled_from(text, TEXT if is_nested else "", TEXT)
    if config.get("audio_model_id") and f"{TOWER}embed_positions.weight" not in tensors:
        audio = _named_model(config, "audio", weights=True).tensors()
        tensors = tensors.filled_from(audio, "model.encoder.", TOWER)
    return tensors


class UltravoxProcessor(Processor):
    asr_prompt = DEFAULT_ASR_PROMPT

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._audio = AUDIO_DEFAULTS | _section(checkpoint.config, "audio")
        self._token_frames = 2 * (DEFAULTS | checkpoint.config)["stack_factor"]
        # The text model has no token for audio, so its authors put the end token in that place.
        self._token = checkpoint.named_tokens()["eos_token"]
        self.control_tokens = (self._token,)
        self.placeholders = {"audio": AUDIO_TOKEN}

    def audio(self, samples: Samples) -> ProcessedMedia:
        length = max(2, math.ceil(len(samples) / HOP_LENGTH)) * HOP_LENGTH
        features = log_mel(samples, self._audio["num_mel_bins"], length)
        pieces = runs_of(features, 2 * self._audio["max_source_positions"])
        step = self._token_frames
        return audio_layout(pieces, lambda frames: math.ceil(frames / step), self._token)


def _config(config: Json) -> DecoderConfig:
    if config.get("audio_latency_block_size"):
        raise ModelError("Ultravox with audio_latency_block_size is not supported")
    if (DEFAULTS | config)["projector_act"] != "swiglu":
        raise ModelError("Ultravox is supported only with the projector_act swiglu")
    text = {"model_type": "llama"} | _section(config, "text")
    if (name := text["model_type"]) not in TEXT_FAMILIES:
        known = ", ".join(TEXT_FAMILIES)
        raise ModelError(f"Ultravox over {name!r} is not supported; these are: {known}")
    return TEXT_FAMILIES[name].config(text)


class UltravoxTower(SerialEncoder):
    """The `Encoder` of audio: Whisper's tower and a gated projector. The projector's second norm is
    in its middle, or before version 0.5 at its end.
    """

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> None:
        settings = DEFAULTS | checkpoint.config
        audio = AUDIO_DEFAULTS | _section(settings, "audio")
        size = audio["d_model"]
        self._ops = load.ops
        self._tower = whisper.WhisperTower(load.under("audio_tower"), audio)
        self._stack: int = settings["stack_factor"]
        self._out_size = decoder.hidden_size

        load = load.under("multi_modal_projector")
        middle = settings["hidden_size"] // 2
        self._first_norm = load.rms_norm("ln_pre", size * self._stack, EPS)
        up = load.take("linear_1.weight", 2 * middle, size * self._stack)
        gate_first = up.select(np.roll(np.arange(2 * middle), middle))
        self._up = load.layer("linear_1", [gate_first], gated=True)
        self._down = load.linear({"linear_2": self._out_size}, middle, bias=False)
        is_in_middle = settings.get("projector_ln_mid")
        self._middle_norm = load.rms_norm("ln_mid", middle, EPS) if is_in_middle else None
        self._last_norm = None if is_in_middle else load.rms_norm("ln_post", self._out_size, EPS)

    def encode_piece(self, features: Floats) -> Generator[None, None, Tensor]:
        ops = self._ops
        x = yield from self._tower.run(features)
        x = with_zero_rows(ops, ops.norm(x, self._tower.final_norm), -x.shape[0] % self._stack)
        return (yield from project(ops, x, self._stack, self._out_size, self._project))

    def _project(self, x: Tensor) -> Tensor:
        ops = self._ops
        stacked = ops.join_rows(x, self._stack)
        hidden = ops.linear(stacked, self._up, norm=self._first_norm, activation=Activation.SILU)
        result = ops.linear(hidden, self._down, norm=self._middle_norm)
        return result if self._last_norm is None else ops.norm(result, self._last_norm)


FAMILY = Family(
    UltravoxProcessor, _config, encoders={AUDIO: UltravoxTower}, open_tensors=_open_tensors
)
