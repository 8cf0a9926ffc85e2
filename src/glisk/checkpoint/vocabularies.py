"""Makes tokenizer.json for a vocabulary that is published in another form.

`added` has the tokens that other files list, by id, and `special` names the special ones.
"""

import base64
from collections.abc import Collection, Mapping, Sequence

from gguf.constants import TokenType
from gguf.vocab import bytes_to_unicode

from glisk.checkpoint.gguf.vocabulary import tokenizer_json
from glisk.errors import ModelError
from glisk.utils.types import Json


def from_merges(
    vocabulary: Mapping[str, int], merges: str, added: Mapping[int, str], special: Collection[str]
) -> str:
    """Converts Qwen's vocab.json and merges.txt."""
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    return _byte_level("qwen2", vocabulary, pairs, added, special)


def from_ranks(lines: str, added: Mapping[int, str], special: Collection[str]) -> str:
    """Converts Kimi's tiktoken.model. The lower a pair's union ranks, the sooner it merges."""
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
    return _byte_level("kimi-k2", ranks, pairs, added, special)


def _byte_level(
    pre_tokenizer: str,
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
    metadata = {"model": "gpt2", "pre": pre_tokenizer, "tokens": tokens, "token_type": types}
    return tokenizer_json({**metadata, "merges": pairs})


def from_sentencepiece(
    content: bytes, added: Mapping[int, str], special: Collection[str], *, adds_bos: bool
) -> str:
    """Converts SentencePiece's tokenizer.model."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ModelError("a tokenizer.model that is not BPE needs a tokenizer.json beside it")
    tokens = [piece.piece for piece in model.pieces]
    types: list[int] = [piece.type for piece in model.pieces]  # GGUF has the same numbers.
    for index in range(len(tokens), max(added, default=0) + 1):
        tokens.append(added.get(index, f"[PAD{index}]"))
        types.append(TokenType.USER_DEFINED if index in added else TokenType.UNUSED)
    for index, token in enumerate(tokens):
        if token.isdigit() and types[index] == TokenType.CONTROL:  # As in ERNIE.
            types[index] = TokenType.USER_DEFINED
        elif token in special and not token.isdigit():
            types[index] = TokenType.CONTROL
    metadata: Json = {
        "model": "llama",
        "tokens": tokens,
        "token_type": types,
        "scores": [piece.score for piece in model.pieces],
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "add_bos_token": adds_bos,
        "bos_token_id": model.trainer_spec.bos_id,
    }
    return tokenizer_json(metadata)
