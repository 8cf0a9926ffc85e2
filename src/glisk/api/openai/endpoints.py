"""The work behind each route."""

from glisk.api import bodies
from glisk.api.dialect import GenerateWork, HttpRequest, ServedModel, TokenizeWork
from glisk.api.errors import UnknownModelError
from glisk.api.openai import protocol
from glisk.api.openai.completions import chat_completion, text_completion
from glisk.config.params import SamplingParams
from glisk.inputs.conversation import Conversation, RawPrompt
from glisk.prompt.prompt import Prompt
from glisk.runtime.request import Request
from glisk.utils.types import Json


def chat_completions(model: ServedModel, call: HttpRequest) -> GenerateWork:
    """Answers a conversation."""
    return chat_completion(*bodies.read_body(model, call, protocol.ChatBody))


def completions(model: ServedModel, call: HttpRequest) -> GenerateWork:
    """Continues one prompt or several."""
    return text_completion(*bodies.read_body(model, call, protocol.CompletionBody))


def tokenize(model: ServedModel, call: HttpRequest) -> TokenizeWork:
    """Returns the token ids of a prompt or a conversation."""
    model, body = bodies.read_body(model, call, protocol.TokenizeBody)
    input_processor = model.runtime.input_processor
    with_strings = body.return_token_strs
    given: Conversation | RawPrompt
    if body.prompt is None:
        turns = input_processor.parser(trusted=False).turns(body.messages)
        given = Conversation(turns, body.prompt_options())
    else:
        given = RawPrompt(body.prompt, body.prompt_options(), (), body.add_special_tokens)

    def reply(prompt: Prompt) -> Json:
        ids = prompt.token_ids.tolist()
        return {
            "count": len(ids),
            "max_model_len": input_processor.max_length,
            "tokens": ids,
            "token_strs": list(map(input_processor.tokenizer.token_text, ids))
            if with_strings
            else None,
        } | ({"image_sizes": prompt.image_sizes} if prompt.image_sizes else {})

    return TokenizeWork(Request(given, SamplingParams()), reply)


def detokenize(model: ServedModel, call: HttpRequest) -> Json:
    """Returns the text of token ids."""
    model, body = bodies.read_body(model, call, protocol.DetokenizeBody)
    return {"prompt": model.runtime.input_processor.detokenize(body.tokens)}


def list_models(model: ServedModel, call: HttpRequest) -> Json:
    """Lists the served model under each of its names, and its adapters."""
    names = *model.names, *model.adapter_names
    return {"object": "list", "data": [_card(model, name) for name in names]}


def show_model(model: ServedModel, call: HttpRequest) -> Json:
    """Describes the served model."""
    name = call.path.removeprefix("/v1/models/")
    if name not in (*model.names, *model.adapter_names):
        raise UnknownModelError(f"that model is not served; {model.names[0]} is")
    return _card(model, name)


def _card(model: ServedModel, name: str) -> Json:
    input_processor = model.runtime.input_processor
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "glisk",
        "parent": model.names[0] if name in model.adapter_names else None,
        "max_model_len": input_processor.max_length,
        "architecture": {
            "input_modalities": ["text", *input_processor.media_kinds],
            "output_modalities": ["text" if model.runtime.config.generates else "embeddings"],
        },
    }
