"""Makes the prompt that asks a conversational model for a transcript."""

from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.inputs.processor import InputProcessor


def build_asr_prompt(
    input_processor: InputProcessor,
    audio: Media,
    language: str | None = None,
    prompt: str | None = None,
) -> RawPrompt:
    """`language` is a name, such as "English". The answer is the transcript, except that without
    a language it begins after any `marker` of the processor's `asr_prompt`.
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
