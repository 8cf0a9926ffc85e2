"""Qwen2-Audio: Whisper's encoder, with its padding masked, before Qwen2."""

from glisk.checkpoint.folder import Checkpoint
from glisk.media.audio import Samples
from glisk.models.audio import pooled, whisper
from glisk.models.audio.features import HOP_LENGTH, runs_of
from glisk.models.audio.layers import halved
from glisk.models.config import DecoderConfig
from glisk.models.encoder import Encoder
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.processor import ProcessedMedia, Processor, audio_layout
from glisk.models.prompts import DEFAULT_ASR_PROMPT
from glisk.prompt.prompt import AUDIO
from glisk.utils.types import Json

START = "<|audio_bos|>"
AUDIO_TOKEN = "<|AUDIO|>"
END = "<|audio_eos|>"
# The published config omits these.
TEXT_DEFAULTS: Json = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32_768,
}
RENAMES = {r"^model\.(audio_tower|multi_modal_projector)\.": r"\1."}
# For a checkpoint whose own template is the text model's. The model expects numbered audio.
TEMPLATE = """\
{% set sounds = namespace(count=0) %}
{% if messages[0].role != "system" %}
<|im_start|>system
You are a helpful assistant.<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}
{% if part.type == "audio" %}
{% set sounds.count = sounds.count + 1 %}
Audio {{ sounds.count }}: <|audio_bos|><|AUDIO|><|audio_eos|>
{% else %}{{ part.text }}{% endif %}
{% endfor %}
{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Qwen2AudioProcessor(Processor):
    control_tokens = START, AUDIO_TOKEN, END
    asr_prompt = DEFAULT_ASR_PROMPT

    def __init__(self, checkpoint: Checkpoint) -> None:
        audio = pooled.DEFAULTS | checkpoint.config["audio_config"]
        self._bands = audio["num_mel_bins"]
        self._max_frames = 2 * audio["max_source_positions"]
        self.placeholders = {"audio": AUDIO_TOKEN}
        self.markers = {"audio": START + AUDIO_TOKEN + END}
        if AUDIO_TOKEN not in (checkpoint.chat_template() or ""):
            self.template = TEMPLATE

    def audio(self, samples: Samples) -> ProcessedMedia:
        """Lays long audio out as several items: the model was trained on one piece at most."""
        pieces = []
        for run in runs_of(samples, self._max_frames * HOP_LENGTH):
            features, frames = pooled.features_then_silence(run, self._bands, self._max_frames)
            pieces.append(features[: 2 * halved(frames) + 1])
        return audio_layout(pieces, lambda frames: frames // 4, AUDIO_TOKEN, between=END + START)


def _config(config: Json) -> DecoderConfig:
    return llama.plain_config(TEXT_DEFAULTS | llama.text_section(config), "qwen2")


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Encoder:
    audio = pooled.DEFAULTS | checkpoint.config["audio_config"]
    size = audio["d_model"]
    tower = whisper.WhisperTower(load.under("audio_tower"), audio)
    projection = load.linear({"multi_modal_projector.linear": decoder.hidden_size}, size, bias=True)
    return pooled.PooledTower(load.ops, tower, projection, decoder.hidden_size, has_margin=True)


FAMILY = Family(
    Qwen2AudioProcessor, _config, encoders={AUDIO: _load_tower}, renames=lambda _: RENAMES
)
