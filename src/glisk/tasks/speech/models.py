"""The loaded speech model, and the Whispers that make up for what Parakeet cannot do."""

from dataclasses import replace
from functools import partial

from glisk.config.defaults import LANGUAGE_MODEL, SPEECH_FALLBACK_MODEL, SPEECH_MODEL
from glisk.config.settings import Settings
from glisk.errors import ModelError
from glisk.loading.memory import sharing_device
from glisk.media.audio import Samples
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.chat_recogniser import ChatRecogniser
from glisk.tasks.speech.language_id import LEAST_VOICE, LIKELY
from glisk.tasks.speech.parakeet import LANGUAGES, ParakeetRecogniser
from glisk.tasks.speech.recogniser import Recogniser, SpeechOptions
from glisk.tasks.speech.segments import Segment, samples_of
from glisk.tasks.speech.whisper.recogniser import WhisperRecogniser
from glisk.tasks.speech.windows import AudioWindow, overlap
from glisk.utils.interrupts import Interrupt
from glisk.utils.lazy import Lazy

EVIDENT = 0.8  # The probability at which the small Whisper's word on a language is taken.
# Parakeet writes foreign speech as nonsense, at a lower mean logprob than nearly all that it knows.
NONSENSE_LOGPROB = -0.3


def companion_settings(settings: Settings, model: str) -> Settings:
    """Returns the settings of a speech model that shares another's device."""
    return sharing_device(settings.for_companion(model))


def default_model(options: SpeechOptions) -> str:
    return SPEECH_FALLBACK_MODEL if _needs_whisper(options) else SPEECH_MODEL


def _needs_whisper(options: SpeechOptions) -> bool:
    has_prompt = bool(options.prompt and options.prompt.strip())
    return options.translate or has_prompt or options.language not in (None, *LANGUAGES)


def _whisper(settings: Settings, purpose: str) -> WhisperRecogniser:
    try:
        return WhisperRecogniser(Runtime(settings))
    except ModelError as error:
        raise ModelError(f"{error} (that model {purpose})") from error


class SpeechModels:
    """Chooses the model for each job. Only its own writes text, unless options `may_swap`."""

    def __init__(self, runtime: Runtime) -> None:
        settings = runtime.settings
        self.own = _recogniser_for(runtime)
        namer = replace(
            companion_settings(settings, LANGUAGE_MODEL),
            threads=1,  # More would contend with those of the model that writes.
            decode_threads=None,
            max_num_batched_tokens=2048,  # A window in one step.
        )
        self._namer = Lazy(partial(_whisper, namer, "tells the language, unless you give it"))
        fallback = companion_settings(settings, SPEECH_FALLBACK_MODEL)
        self._fallback = Lazy(partial(_whisper, fallback, "does what Parakeet cannot"))

    def close(self) -> None:
        for whisper in filter(None, (self._namer.made, self._fallback.made)):
            whisper.runtime.close()

    def prepare(self, options: SpeechOptions) -> None:
        """Loads now what the first speech would have to wait for."""
        if isinstance(self.recogniser(options), ParakeetRecogniser) and not options.language:
            self._namer.get()

    def recogniser(self, options: SpeechOptions) -> Recogniser:
        swaps = options.may_swap and isinstance(self.own, ParakeetRecogniser)
        return self._fallback.get() if swaps and _needs_whisper(options) else self.own

    def language_odds(
        self, samples: Samples, closely: bool, options: SpeechOptions, interrupt: Interrupt
    ) -> dict[str, float]:
        """Returns the likeliest languages, or none for a model that finds them as it writes."""
        recogniser = self.recogniser(options)
        if isinstance(recogniser, WhisperRecogniser):
            return recogniser.language_odds(samples, closely, options, interrupt)
        if not isinstance(recogniser, ParakeetRecogniser):
            return {}
        odds = self._namer.get().language_odds(samples, closely, SpeechOptions(), interrupt)
        known = {code: odds.get(code, 0) for code in recogniser.languages}
        foreign = sum(odds.values()) - sum(known.values())
        if foreign < EVIDENT:
            best = max(known, key=known.__getitem__)
            is_clear = known[best] >= LIKELY * (1 - foreign) and foreign < 0.5
            return {best: 1} if is_clear else known  # The name does not change Parakeet's text.
        if not closely:  # A glance may confirm a foreign language, but is never sure of one.
            return {code: 0.9 * probability for code, probability in odds.items()}
        if options.may_swap:
            return self._fallback.get().language_odds(samples, True, SpeechOptions(), interrupt)
        return {max(odds.keys() - known.keys(), key=odds.__getitem__): foreign}

    def recognise(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> list[Segment]:
        """Transcribes a window in its own language, unless one was given."""
        own = replace(options, language=options.language or window.language)
        recogniser = self.recogniser(own)
        segments = recogniser.recognise(window, own, interrupt)
        if options.language or not isinstance(recogniser, ParakeetRecogniser):
            return segments
        part = _doubtful_part(window, segments)
        if not (
            part and (language := self._foreign_language(part, recogniser, options, interrupt))
        ):
            return segments
        before = [each for each in segments if each.start + each.end < 2 * part.time(0)]
        after = [each for each in segments if each.start + each.end > 2 * part.time(part.seconds)]
        if not options.may_swap:
            return before + after
        written = self._fallback.get().recognise(part, replace(own, language=language), interrupt)
        return before + written + after

    def _foreign_language(
        self,
        window: AudioWindow,
        parakeet: ParakeetRecogniser,
        options: SpeechOptions,
        interrupt: Interrupt,
    ) -> str | None:
        """Returns a window's language, if Parakeet does not know it."""
        for whisper in (self._namer, self._fallback)[: 1 + options.may_swap]:
            odds = whisper.get().language_odds(window.samples, True, SpeechOptions(), interrupt)
            language = max(odds, key=odds.__getitem__)
            if language in parakeet.languages and odds[language] >= 0.5:
                break
        return None if language in parakeet.languages else language


def _doubtful_part(window: AudioWindow, segments: list[Segment]) -> AudioWindow | None:
    """Returns the stretches of voice in which segments may be nonsense, if they are long enough."""
    doubtful = [samples_of(each) for each in segments if each.avg_logprob < NONSENSE_LOGPROB]
    voice = [each for each in window.voice if any(overlap(each, other) for other in doubtful)]
    if sum(map(len, voice)) < LEAST_VOICE:
        return None
    return window.part(voice[0].start, voice[-1].stop)


def _recogniser_for(runtime: Runtime) -> Recogniser:
    if runtime.config.transducer:
        return ParakeetRecogniser(runtime)
    if runtime.config.is_encoder_decoder:
        return WhisperRecogniser(runtime)
    return ChatRecogniser(runtime)
