"""Qwen3-ASR: Qwen3-Omni's audio tower before Qwen3."""

from glisk.checkpoint.folder import Checkpoint
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.models.audio import qwen3
from glisk.models.audio.features import log_mel, pad_to_length
from glisk.models.config import DecoderConfig
from glisk.models.encoder import Encoder
from glisk.models.families.llama import llama
from glisk.models.families.qwen.vision import thinker_section
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.processor import ProcessedMedia, Processor, audio_layout
from glisk.models.prompts import AsrPrompt
from glisk.prompt.prompt import AUDIO
from glisk.utils.types import Json

START = "<|audio_start|>"
AUDIO_TOKEN = "<|audio_pad|>"
END = "<|audio_end|>"
MIN_SAMPLES = SAMPLE_RATE // 2
AUDIO_DEFAULTS = qwen3.DEFAULTS | {
    "num_mel_bins": 128,
    "d_model": 1024,
    "encoder_layers": 24,
    "encoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
}
RENAMES = {
    r"^thinker\.": "",
    r"^model\.audio_tower\.": "audio_tower.",
    r"^model\.multi_modal_projector\.linear_": "audio_tower.proj",
}
LISTED_LANGUAGES = """
    ar Arabic, cs Czech, da Danish, de German, el Greek, en English, es Spanish, fa Persian,
    fi Finnish, fr French, hi Hindi, hu Hungarian, id Indonesian, it Italian, ja Japanese,
    ko Korean, mk Macedonian, ms Malay, nl Dutch, pl Polish, pt Portuguese, ro Romanian, ru Russian,
    sv Swedish, th Thai, tl Filipino, tr Turkish, vi Vietnamese, yue Cantonese, zh Chinese
"""
LANGUAGES = dict(entry.split() for entry in LISTED_LANGUAGES.split(","))
# The model reads text only in the system message, and the published template drops all other. So
# this one moves the user's text there.
TEMPLATE = """\
<|im_start|>system
{% set gap = joiner("\\n") %}
{% for message in messages if message.role in ("system", "user") %}
{% for part in message.content if part.type == "text" and part.text %}
{{ gap() + part.text }}{% endfor %}
{% endfor %}<|im_end|>
{% for message in messages if message.role in ("user", "assistant") %}
<|im_start|>{{ message.role }}
{% for part in message.content %}
{% if part.type == "audio" %}<|audio_start|><|audio_pad|><|audio_end|>{% endif %}
{% if message.role == "assistant" %}{{ part.text }}{% endif %}
{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Qwen3AsrProcessor(Processor):
    control_tokens = START, AUDIO_TOKEN, END
    template = TEMPLATE
    asr_prompt = AsrPrompt("", "language {name}", "{prompt}", "<asr_text>", LANGUAGES)

    def __init__(self, checkpoint: Checkpoint) -> None:
        audio = _audio_section(checkpoint.config)
        self._bands = audio["num_mel_bins"]
        self._framing = qwen3.Framing(audio)
        self.placeholders = {"audio": AUDIO_TOKEN}
        self.markers = {"audio": START + AUDIO_TOKEN + END}

    def audio(self, samples: Samples) -> ProcessedMedia:
        framing = self._framing
        features = log_mel(pad_to_length(samples, MIN_SAMPLES), self._bands)
        pieces = framing.pieces(framing.padded(features))
        return audio_layout(pieces, framing.token_count, AUDIO_TOKEN)


def _audio_section(config: Json) -> Json:
    return AUDIO_DEFAULTS | dict(thinker_section(config)["audio_config"])


def _config(config: Json) -> DecoderConfig:
    """Returns plain Qwen3. The config has M-RoPE's sections, but all three axes are equal."""
    thinker = {"tie_word_embeddings": True} | thinker_section(config)
    return llama.plain_config(llama.text_section(thinker), "qwen3")


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Encoder:
    audio = _audio_section(checkpoint.config)
    return qwen3.Qwen3AudioTower(load.under("audio_tower"), audio, decoder.hidden_size)


FAMILY = Family(
    Qwen3AsrProcessor, _config, encoders={AUDIO: _load_tower}, renames=lambda _: RENAMES
)
