"""Qwen2.5-Omni's thinker: Qwen2.5-VL with a Whisper-like audio tower."""

from collections.abc import Iterator, Sequence

from glisk.checkpoint.folder import Checkpoint
from glisk.media.audio import Samples
from glisk.models.audio import pooled, whisper
from glisk.models.audio.features import runs_of
from glisk.models.audio.layers import sinusoids
from glisk.models.config import DecoderConfig
from glisk.models.encoder import Encoder
from glisk.models.families.llama import llama
from glisk.models.families.qwen import omni
from glisk.models.families.qwen.vision import thinker_section
from glisk.models.layers.rotary import chunked, mrope_sections
from glisk.models.loader import WeightLoader
from glisk.models.processor import ProcessedMedia, audio_layout
from glisk.prompt.layout import Placeholder
from glisk.prompt.positions import Timelines
from glisk.utils.types import Json


class Qwen25OmniProcessor(omni.OmniProcessor):
    tokens = omni.OmniTokens(
        *("<|vision_bos|>", "<|IMAGE|>", "<|VIDEO|>", "<|vision_eos|>"),
        *("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"),
    )
    position_rule = Timelines(shares_markers=True)

    def audio(self, samples: Samples) -> ProcessedMedia:
        audio = pooled.DEFAULTS | self._thinker["audio_config"]
        features, frames = pooled.features_then_silence(samples, audio["num_mel_bins"], None)
        runs = runs_of(features[:frames], 2 * audio.get("n_window", 100))
        pieces = [run for run in runs if pooled.token_count(len(run))]
        return audio_layout(pieces, pooled.token_count, self.tokens.audio)

    def _after_audio(self, frames: Sequence[Placeholder]) -> Iterator[tuple[int, Placeholder]]:
        """Lets frames and audio take turns. As in the reference, a turn that has no frames of its
        own gets one token of the next.
        """
        length = int(self._positions_per_second * self._thinker.get("seconds_per_chunk", 2))
        turn = 0
        for placeholder in frames:
            due = int(placeholder.time or 0) // length
            turn = min(turn + 1, due)
            rest = placeholder
            while turn < due and rest.tokens > 1:
                first, rest = rest.split(1)
                yield turn * length, first
                turn += 1
            yield turn * length, rest


def _config(config: Json) -> DecoderConfig:
    text = omni.text_section(config)
    return llama.plain_config(text, "qwen2", chunked(mrope_sections(text, [16, 24, 24])))


def _load_audio(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Encoder:
    load = load.under("audio_tower")
    audio = pooled.DEFAULTS | thinker_section(checkpoint.config)["audio_config"]
    size = audio["d_model"]
    positions = sinusoids(range(audio.get("n_window", 100)), size)
    encoder = whisper.WhisperTower(load, audio, "ln_post", positions)
    projection = load.linear({"proj": decoder.hidden_size}, size, bias=True)
    return pooled.PooledTower(load.ops, encoder, projection, decoder.hidden_size)


FAMILY = omni.family(Qwen25OmniProcessor, _config, _load_audio)
