"""What `LLM.get_tokenizer` returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from glisk.config.options import builtin
from glisk.inputs.processor import InputProcessor


class LibraryTokenizer:
    """The methods of transformers' tokenizers that vLLM's examples use. As there, control tokens in
    text count as such.
    """

    def __init__(self, input_processor: InputProcessor) -> None:
        self._input_processor = input_processor
        self._tokenizer = input_processor.tokenizer
        self.eos_token = input_processor.named_tokens.get("eos_token")
        self.eos_token_id = self._tokenizer.token_id(self.eos_token or "")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode_marked(text, (), add_bos=add_special_tokens)[0]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        hidden = self._tokenizer.special_ids if skip_special_tokens else ()
        shown = [token for token in builtin(token_ids) if token not in hidden]
        return self._input_processor.detokenize(shown)

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if isinstance(tokens, str):
            return self._tokenizer.token_id(tokens)
        return [self._tokenizer.token_id(token) for token in tokens]

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> Any:
        """Returns ids or text for a conversation, or a list of those for a list of them."""

        def apply(messages: Sequence[Mapping[str, Any]]) -> str | list[int]:
            text = self._input_processor.renderer.template.render(
                [{**message, "content": _content(message.get("content"))} for message in messages],
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
            )
            return self.encode(text, add_special_tokens=False) if tokenize else text

        is_one = isinstance(conversation[0], Mapping)
        return apply(conversation) if is_one else list(map(apply, conversation))


def _content(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given or ""
    parts = ({"type": "text", "text": part} if isinstance(part, str) else part for part in given)
    return [part | {"type": part["type"].removesuffix("_url")} for part in parts]
