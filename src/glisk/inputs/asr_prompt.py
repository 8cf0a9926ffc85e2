"""Makes the prompt that asks a conversational model for a transcript."""

from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.inputs.processor import Prompter


def dictation_prompt(
    prompter: Prompter, sound: Media, language: str | None = None, prompt: str | None = None
) -> RawPrompt:
    """`language` is a name, such as "English". The answer is the transcript, except that without
    a language it begins after any `marker` of the processor's `dictation`.
    """
    dictation = prompter.processor.dictation
    if dictation is None:
        raise InputError("this model cannot hear")
    named = dictation.language.format(name=language) if language else ""
    instruction = dictation.instruction + ("" if dictation.marker else named)
    turns = [Turn("user", [sound, instruction] if instruction else [sound])]
    if prompt:
        turns.insert(0, Turn("system", dictation.context.format(prompt=prompt)))
    options = PromptOptions()
    text = prompter.renderer.render(Conversation(turns, options), [["audio"]], lambda _: None)
    if named and dictation.marker:
        text += prompter.tokenizer.escape(named) + dictation.marker
    return RawPrompt(text, options, [sound], add_special_tokens=False)
