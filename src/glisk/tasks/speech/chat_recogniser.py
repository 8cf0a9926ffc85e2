"""Transcribes with a chat model that takes audio. It gives no times within a window."""

from dataclasses import replace

from glisk.config.params import SamplingParams
from glisk.errors import EngineError, InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.inputs.processor import InputProcessor
from glisk.media.audio import SAMPLE_RATE, Audio
from glisk.outputs.results import CompletionOutput
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.languages import CODES, NAMES, UNSPACED
from glisk.tasks.speech.recogniser import LOOP_DETECTION, SpeechOptions, compression_ratio
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.windows import AudioWindow
from glisk.utils.interrupts import Interrupt

MAX_TOKENS = 1024  # Of a window: several times what can be said in one.


class ChatRecogniser:
    """The `Recogniser` that asks for each window's transcript in a conversation."""

    window_samples = 30 * SAMPLE_RATE
    max_pause = 2 * SAMPLE_RATE

    def __init__(self, runtime: Runtime) -> None:
        self.max_concurrent_windows = runtime.max_num_seqs
        self._runtime = runtime
        asr_prompt = runtime.input_processor.processor.asr_prompt
        self._names = (asr_prompt and asr_prompt.languages) or NAMES

    def check(self, options: SpeechOptions) -> None:
        if options.language and options.language not in self._names:
            raise InputError(
                f"this model does not know {NAMES[options.language]}; it knows "
                + ", ".join(self._names)
            )
        if options.translate:
            raise InputError("only Whisper translates here; ask this model in a conversation")
        if options.timestamps == "word":
            raise InputError("only Parakeet and Whisper give the times of words")

    def recognise(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> list[Segment]:
        for temperature in options.temperatures:
            answer = self._answer(window, replace(options, temperature=temperature), interrupt)
            if answer.finish_reason == "stop":
                break
        else:
            raise EngineError(
                f"the transcript from {window.time(0):g} s on does not come to an end"
            )
        language, text = self._read(answer, options.language)
        if not text:
            return []
        segment = Segment(
            start=window.time(0),
            end=window.time(window.seconds),
            text=text if language in UNSPACED else f" {text}",
            tokens=list(answer.token_ids),
            language=language,
            temperature=temperature,
            avg_logprob=(answer.cumulative_logprob or 0) / len(answer.token_ids),
            compression_ratio=compression_ratio(text),
        )
        return [segment]

    def _answer(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> CompletionOutput:
        runtime = self._runtime
        audio = Media("the recording", Audio([window.samples], runtime.settings.limits), "audio")
        name = self._names.get(options.language or "")
        given = build_asr_prompt(runtime.input_processor, audio, name, options.prompt)
        params = SamplingParams(
            temperature=options.temperature,
            seed=options.seed or 0,
            max_tokens=MAX_TOKENS,
            logprobs=0,
            repetition_detection=LOOP_DETECTION,
        )
        with runtime.submit(Request(given, params, adapter=options.adapter), interrupt) as handle:
            result = handle.result()
        answer = result.outputs[0]
        if options.stats:
            options.stats.add(len(result.prompt_token_ids), len(answer.token_ids), result.metrics)
        return answer

    def _read(self, answer: CompletionOutput, language: str | None) -> tuple[str | None, str]:
        """Returns the language and the text. Some models name the first, before a marker."""
        input_processor = self._runtime.input_processor
        assert input_processor.processor.asr_prompt
        tokenizer = input_processor.tokenizer
        marker = tokenizer.token_id(input_processor.processor.asr_prompt.marker)
        tokens = list(answer.token_ids)
        if marker is None or marker not in tokens:
            return language, answer.text.strip()
        at = tokens.index(marker)
        name = tokenizer.decode(tokens[:at]).rpartition(" ")[2]
        said = [token for token in tokens[at + 1 :] if token not in tokenizer.special_ids]
        return language or CODES.get(name.lower()), tokenizer.decode(said).strip()


def build_asr_prompt(
    input_processor: InputProcessor,
    audio: Media,
    language: str | None = None,
    prompt: str | None = None,
) -> RawPrompt:
    """Returns the prompt that asks for a transcript of the audio.

    `language` is a name, such as "English". Without one, the transcript follows any `marker` of the
    processor's `asr_prompt` in the answer.
    """
    asr_prompt = input_processor.processor.asr_prompt
    if asr_prompt is None:
        raise InputError("this model cannot hear")
    named = asr_prompt.language.format(name=language) if language else ""
    instruction = asr_prompt.instruction + ("" if asr_prompt.marker else named)
    turns = [Turn("user", [audio, instruction] if instruction else [audio])]
    if prompt:
        turns.insert(0, Turn("system", asr_prompt.context.format(prompt=prompt)))
    options = PromptOptions()
    text = input_processor.renderer.render(
        Conversation(turns, options), [["audio"]], lambda _: None
    )
    if named and asr_prompt.marker:
        text += input_processor.tokenizer.escape(named) + asr_prompt.marker
    return RawPrompt(text, options, [audio], add_special_tokens=False)
