"""Makes tokenizer.json for a byte-level vocabulary that is published in another form.

`added` has the tokens that other files list, by id, and `special` names the special ones.
"""

import base64
from collections.abc import Collection, Mapping, Sequence

from gguf.constants import TokenType
from gguf.vocab import bytes_to_unicode

from glisk.checkpoint.gguf.vocabulary import tokenizer_json


def from_merges(
    vocabulary: Mapping[str, int], merges: str, added: Mapping[int, str], special: Collection[str]
) -> str:
    """Takes Qwen's vocab.json and merges.txt."""
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    return _convert("qwen2", vocabulary, pairs, added, special)


def from_ranks(lines: str, added: Mapping[int, str], special: Collection[str]) -> str:
    """Takes Kimi's tiktoken.model. Two neighbours merge sooner the lower their union's rank."""
    alphabet = bytes_to_unicode()
    ranks = {
        "".join(alphabet[byte] for byte in base64.b64decode(token)): int(rank)
        for token, rank in map(str.split, lines.splitlines())
    }
    pairs = [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return _convert("kimi-k2", ranks, pairs, added, special)


def _convert(
    splitting: str,
    vocabulary: Mapping[str, int],
    pairs: Sequence[str],
    added: Mapping[int, str],
    special: Collection[str],
) -> str:
    texts = {index: token for token, index in vocabulary.items()} | dict(added)
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(max(texts) + 1)]
    types = [TokenType.NORMAL] * len(tokens)
    for index, token in added.items():
        types[index] = TokenType.CONTROL if token in special else TokenType.USER_DEFINED
    return tokenizer_json(
        {"model": "gpt2", "pre": splitting, "tokens": tokens, "token_type": types, "merges": pairs}
    )
