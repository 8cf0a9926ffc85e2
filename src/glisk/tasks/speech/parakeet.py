"""Transcribes a window with Parakeet, whose tokens come with their times."""

import re
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from glisk.engine.sequence import Sequence as EngineSequence
from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE
from glisk.models.audio.conformer import HALVINGS, rows_for
from glisk.models.audio.features import HOP_LENGTH, N_FFT, nemo_mel, pad_to_length
from glisk.prompt.prompt import Prompt, Span
from glisk.runtime.handles import FutureListener
from glisk.runtime.runtime import Runtime
from glisk.step import ChunkResult, Emission, Readout
from glisk.tasks.speech.languages import NAMES
from glisk.tasks.speech.pieces import piece_of
from glisk.tasks.speech.recogniser import SpeechOptions, compression_ratio
from glisk.tasks.speech.segments import Segment, Word
from glisk.tasks.speech.windows import AudioWindow
from glisk.utils.interrupts import Interrupt

# Of v3. Its files do not list them. Earlier versions have a small vocabulary, and know English.
LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk".split()
ENGLISH_VOCABULARY = 2048
ROW_SAMPLES = HOP_LENGTH << HALVINGS
WINDOW_SAMPLES = 30 * SAMPLE_RATE
WINDOWS_IN_FLIGHT = 8
SENTENCE_END = re.compile(r"[.?!;…][\"'»”)]*$")
ABBREVIATION = re.compile(r"(?:[A-Z]|Mrs?|Ms|Dr|St|Prof|\d+)\.")
SEGMENT_PAUSE = 1.0  # In seconds.
UNVOICED_LOGPROB = -0.3  # Where the voice detector heard nobody, less likely text is dropped.


class EmissionReader(FutureListener[Sequence[Emission]]):
    """The listener and the `PromptReader` of a window's sequence, which is one chunk."""

    start = 0

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        return Readout()

    def receive(self, tokens: range, result: ChunkResult) -> None:
        self.future.set_result(result.emissions)


class ParakeetRecogniser:
    """The `Recogniser` for a transducer. It cannot tell which language it hears."""

    max_pause = 2 * SAMPLE_RATE

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tokenizer = runtime.input_processor.tokenizer
        self._bands = runtime.model_settings["encoder_config"]["num_mel_bins"]
        longest = (runtime.input_processor.max_length - 1) * ROW_SAMPLES
        self.window_samples = min(WINDOW_SAMPLES, longest)
        self.max_concurrent_windows = min(runtime.max_num_seqs, WINDOWS_IN_FLIGHT)
        self.languages = LANGUAGES if runtime.config.vocab_size > ENGLISH_VOCABULARY else ["en"]

    def check(self, options: SpeechOptions) -> None:
        advice = "use openai/whisper-small, or name no model"
        if options.language and options.language not in self.languages:
            raise InputError(f"this model does not know {NAMES[options.language]}; {advice}")
        if options.translate:
            raise InputError(f"this model cannot translate; {advice}")
        if options.prompt and options.prompt.strip():
            raise InputError(f"this model takes no prompt; {advice}")

    def recognise(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> list[Segment]:
        emissions = self.emissions(window, options, interrupt)
        said = [each for each in emissions if each.token not in self._tokenizer.special_ids]
        segments = [self._segment(words, window, options) for words in self._sentences(said)]
        return [
            each
            for each in segments
            if each.text.strip() and (window.voice or each.avg_logprob > UNVOICED_LOGPROB)
        ]

    def emissions(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> Sequence[Emission]:
        features = nemo_mel(pad_to_length(window.samples, N_FFT), self._bands)
        rows = rows_for(len(features))
        span = Span(0, piece_of(features), range(rows), bidirectional=True)
        positions = np.arange(rows, dtype=np.int32)
        prompt = Prompt(np.zeros_like(positions), positions[None], rows, (span,))
        reader = EmissionReader()
        sequence = EngineSequence(
            prompt.adapted(options.adapter), reader, max_tokens=0, prompt_reader=reader
        )
        with self._runtime.submit_sequences([sequence], [reader.future], interrupt) as handle:
            (emissions,) = handle.results()
        if options.stats:
            options.stats.add(rows, len(emissions), sequence.usage)
        return emissions

    def _text(self, emissions: Sequence[Emission]) -> str:
        parts = (self._tokenizer.token_bytes(each.token) for each in emissions)
        return b"".join(parts).decode(errors="replace")

    def _sentences(self, emissions: Sequence[Emission]) -> Iterator[list[list[Emission]]]:
        """Groups tokens into words, and those up to a sentence's end or a long pause."""
        words: list[list[Emission]] = []
        for emission in emissions:
            if words and not self._text([emission]).startswith(" "):
                words[-1].append(emission)
                continue
            if words and self._ends_segment(words[-1], emission):
                yield words
                words = []
            words.append([emission])
        if words:
            yield words

    def _ends_segment(self, word: Sequence[Emission], following: Emission) -> bool:
        text = self._text(word).strip()
        is_stop = SENTENCE_END.search(text) and not ABBREVIATION.fullmatch(text)
        return bool(is_stop) or _seconds(following.frame) - self._end(word) > SEGMENT_PAUSE

    def _end(self, word: Sequence[Emission]) -> float:
        """Returns when a word's last sound ends. Its punctuation may come long after."""
        sounds = [each for each in word if re.search(r"\w", self._text([each]))] or word
        return _seconds(sounds[-1].frame + max(1, sounds[-1].duration))

    def _segment(
        self, words: Sequence[Sequence[Emission]], window: AudioWindow, options: SpeechOptions
    ) -> Segment:
        emissions = [each for word in words for each in word]
        timed = [
            Word(
                self._text(word).strip(),
                window.time(_seconds(word[0].frame)),
                window.time(self._end(word)),
            )
            for word in words
        ]
        text = " " + self._text(emissions).strip()
        return Segment(
            start=timed[0].start,
            end=timed[-1].end,
            text=text,
            tokens=[each.token for each in emissions],
            words=[each for each in timed if each.word],
            seek=window.start // HOP_LENGTH,
            avg_logprob=statistics.fmean(each.logprob for each in emissions),
            compression_ratio=compression_ratio(text),
            language=options.language,
        )


def _seconds(rows: int) -> float:
    return rows * ROW_SAMPLES / SAMPLE_RATE
