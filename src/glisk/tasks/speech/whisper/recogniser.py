"""Transcribes a window with Whisper, under OpenAI's guards against loops and made-up text."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.models.audio.features import HOP_LENGTH, log_mel
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.languages import UNSPACED
from glisk.tasks.speech.levels import is_quiet
from glisk.tasks.speech.recogniser import SpeechOptions, compression_ratio
from glisk.tasks.speech.segments import Segment, Word
from glisk.tasks.speech.whisper import phrases
from glisk.tasks.speech.whisper.alignment import entry_columns, split_words
from glisk.tasks.speech.whisper.decoder import WindowDecoder
from glisk.tasks.speech.whisper.sampling import DecodingAttempt
from glisk.tasks.speech.whisper.tokens import TIMESTAMP_SECONDS, WhisperTokens
from glisk.tasks.speech.windows import AudioWindow
from glisk.utils.interrupts import Interrupt

LOGPROB_THRESHOLD = -1  # On average, of an attempt that is trusted.
COMPRESSION_RATIO_THRESHOLD = 2.4
NO_SPEECH_THRESHOLD = 0.6  # Above this probability, text that is not trusted is dropped.
# Where the voice detector heard nobody, any text is dropped above this probability.
UNVOICED_NO_SPEECH_THRESHOLD = 0.2
SOUND_EFFECT = re.compile(r"[\s♪♫]*(?:[(\[*].*)?", re.DOTALL)  # Such as "(gentle music)".
GLANCE_SAMPLES = 6 * SAMPLE_RATE
TRUSTED_TEMPERATURE = 0.5  # Text from a higher one is no context for what follows.
FRAMES_PER_ROW = 2
TURBO_LAYERS = (32, 4)  # Of the encoder and the decoder. Nothing else in its files marks it.


class DecodingResult(NamedTuple):
    """An attempt, with the measures by which the guards judge it."""

    attempt: DecodingAttempt
    compression_ratio: float
    no_speech_prob: float

    @property
    def is_silence(self) -> bool:
        return (
            self.no_speech_prob > NO_SPEECH_THRESHOLD
            and self.attempt.avg_logprob < LOGPROB_THRESHOLD
        )

    @property
    def is_orderly(self) -> bool:
        return self.attempt.is_whole and self.compression_ratio <= COMPRESSION_RATIO_THRESHOLD


class WhisperRecogniser:
    """The `Recogniser` for Whisper."""

    max_pause = 4 * SAMPLE_RATE  # A window costs the same, however short it is.

    def __init__(self, runtime: Runtime) -> None:
        settings = runtime.model_settings
        self.window_samples = settings["max_source_positions"] * FRAMES_PER_ROW * HOP_LENGTH
        # One slot stays free, so that a window's blocks outlast the gaps between its sequences.
        self.max_concurrent_windows = max(1, min(runtime.max_num_seqs, runtime.max_sequences - 1))
        self.runtime = runtime
        self._bands = settings["num_mel_bins"]
        self._tokens = WhisperTokens(runtime.input_processor.tokenizer, settings)
        layers = settings["decoder_layers"]
        self._is_turbo = (settings["encoder_layers"], layers) == TURBO_LAYERS
        upper_half = [
            (layer, head)
            for layer in range(layers // 2, layers)
            for head in range(settings["decoder_attention_heads"])
        ]
        listed = settings.get("alignment_heads") or ()
        # Distilled models keep their teacher's list.
        is_own = listed and all(layer < layers for layer, _ in listed)
        self._heads = [(layer, head) for layer, head in listed] if is_own else upper_half

    def check(self, options: SpeechOptions) -> None:
        if options.translate and self._is_turbo:
            raise InputError(
                "whisper-large-v3-turbo was not trained to translate, and would write the speech "
                "in its own language; use openai/whisper-large-v3 or openai/whisper-small"
            )
        self._tokens.check(options)

    def language_odds(
        self, samples: Samples, closely: bool, options: SpeechOptions, interrupt: Interrupt
    ) -> dict[str, float]:
        """Returns the likeliest languages. Unless `closely`, it hears a few seconds, unpadded."""
        length = self.window_samples if closely else min(self.window_samples, GLANCE_SAMPLES)
        return self._decoder_for(samples[:length], options, interrupt, length).language_odds()

    def recognise(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> list[Segment]:
        window_decoder = self._decoder_for(window.samples, options, interrupt)
        language = options.language or next(iter(window_decoder.language_odds()))
        options = replace(options, language=language)
        has_voice = bool(window.voice)
        segments = []
        earlier: list[int] = []  # The rest of a window may be only a few words, and needs these.
        while result := self._decode(window_decoder, options, earlier, has_voice):
            attempt = result.attempt
            found = phrases.split(attempt.tokens, self._tokens, window.seconds, attempt.is_whole)
            own = self._segments(window, result, found.finished, language)
            if not has_voice:
                own = [each for each in own if not SOUND_EFFECT.fullmatch(each.text)]
            if own:
                own = self._with_words(own, window, window_decoder, options)
            segments += own
            if found.resume_at is None:
                break
            earlier = attempt.tokens if attempt.temperature <= TRUSTED_TEMPERATURE else []
            earlier = earlier[: sum(len(phrase.tokens) for phrase in found.finished)]
            window = window.after(found.resume_at)
            if not window.voice if has_voice else is_quiet(window.samples):
                break
            window_decoder = self._decoder_for(window.samples, options, interrupt)
        return segments

    def _decoder_for(
        self, samples: Samples, options: SpeechOptions, interrupt: Interrupt, length: int = 0
    ) -> WindowDecoder:
        features = log_mel(samples, self._bands, length or self.window_samples)
        return WindowDecoder(
            self.runtime, self._tokens, features, interrupt, options.adapter, options.stats
        )

    def _decode(
        self,
        window_decoder: WindowDecoder,
        options: SpeechOptions,
        earlier: list[int],
        has_voice: bool,
    ) -> DecodingResult | None:
        """Raises the temperature until an attempt can be trusted, or else returns the best. Returns
        None if nothing is said.
        """
        opening = self._tokens.opening(options, earlier)
        no_speech = window_decoder.no_speech_probability(opening)
        if not has_voice and no_speech > UNVOICED_NO_SPEECH_THRESHOLD:
            return None
        timed = options.timestamps is not None
        readings = []
        for temperature in options.temperatures:
            prompt = opening + self._tokens.task(options, timed=timed)
            attempt = window_decoder.attempt(prompt, temperature, options.seed, timed)
            ratio = compression_ratio(self._tokens.text(attempt.tokens).strip())
            result = DecodingResult(attempt, ratio, no_speech)
            if result.is_silence:
                return None
            if result.is_orderly and attempt.avg_logprob >= LOGPROB_THRESHOLD:
                return result
            readings.append(result)
            timed |= not attempt.is_whole  # Then what it has no room for can be read afterwards.
        return max(readings, key=lambda each: (each.is_orderly, each.attempt.avg_logprob))

    def _segments(
        self,
        window: AudioWindow,
        result: DecodingResult,
        found: list[phrases.Phrase],
        language: str,
    ) -> list[Segment]:
        return [
            Segment(
                start=window.time(phrase.start),
                end=window.time(phrase.end),
                text=text,
                tokens=phrase.tokens,
                language=language,
                seek=window.start // HOP_LENGTH,
                temperature=result.attempt.temperature,
                avg_logprob=result.attempt.avg_logprob,
                compression_ratio=result.compression_ratio,
                no_speech_prob=result.no_speech_prob,
            )
            for phrase in found
            if (text := self._tokens.text(phrase.tokens)).strip()
        ]

    def _with_words(
        self,
        segments: list[Segment],
        window: AudioWindow,
        window_decoder: WindowDecoder,
        options: SpeechOptions,
    ) -> list[Segment]:
        """Runs the text once more, without timestamps, to see where the model attends."""
        tokens = self._tokens
        texts = [[token for token in each.tokens if token < tokens.end] for each in segments]
        text = [token for part in texts for token in part]
        prompt = [tokens.start, *tokens.task(options, timed=False)]
        weights = window_decoder.attention(prompt + text, self._heads)
        audio_rows = math.ceil(window.seconds / TIMESTAMP_SECONDS)
        columns = entry_columns(weights[:, len(prompt) - 1 :, :audio_rows])
        times = [window.time(column * TIMESTAMP_SECONDS) for column in columns.tolist()]
        spaced = options.translate or options.language not in UNSPACED
        timed = []
        for segment, part in zip(segments, texts, strict=True):
            found = split_words(list(map(tokens.text_bytes, part)), spaced=spaced)
            words = [Word(text.strip(), times[start], times[stop]) for text, start, stop in found]
            timed.append(replace(segment, words=[word for word in words if word.word]))
            del times[: len(part)]
        return timed
