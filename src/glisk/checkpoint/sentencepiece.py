"""Makes tokenizer.json for a checkpoint that has only SentencePiece's tokenizer.model."""

from collections.abc import Collection, Mapping
from typing import Any

from gguf.constants import TokenType
from sentencepiece import sentencepiece_model_pb2

from glisk.checkpoint.gguf.vocabulary import tokenizer_json
from glisk.errors import ModelError


def convert(
    content: bytes, added: Mapping[int, str], special: Collection[str], *, adds_bos: bool
) -> str:
    """`added` has the tokens that other files list, by id."""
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
    metadata: dict[str, Any] = {
        "model": "llama",
        "tokens": tokens,
        "token_type": types,
        "scores": [piece.score for piece in model.pieces],
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "add_bos_token": adds_bos,
        "bos_token_id": model.trainer_spec.bos_id,
    }
    return tokenizer_json(metadata)
