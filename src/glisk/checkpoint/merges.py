"""Makes tokenizer.json for a Qwen checkpoint that has only vocab.json and merges.txt."""

from collections.abc import Collection, Mapping

from gguf.constants import TokenType

from glisk.checkpoint.gguf.vocabulary import tokenizer_json


def convert(
    vocabulary: Mapping[str, int], merges: str, added: Mapping[int, str], special: Collection[str]
) -> str:
    """`added` has the tokens that other files list, by id."""
    texts = {index: token for token, index in vocabulary.items()} | dict(added)
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(max(texts) + 1)]
    types = [TokenType.NORMAL] * len(tokens)
    for index, token in added.items():
        types[index] = TokenType.CONTROL if token in special else TokenType.USER_DEFINED
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    return tokenizer_json(
        {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": types, "merges": pairs}
    )
