"""Rebuilds tokenizer.json from a GGUF file's vocabulary."""

from collections.abc import Sequence
from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from glisk.errors import ModelError

ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED)
# The file names its way of splitting words. These two differ in how many digits stay together.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGITS = {"qwen2": "", "llama-bpe": "{1,3}"}


def tokenizer_json(metadata: dict[str, Any]) -> str:
    """`metadata` has the keys under "tokenizer.ggml."."""
    tokens = metadata["tokens"]
    types = metadata["token_type"]
    kind = metadata["model"]
    # As in the original, added tokens at the end are not among the model's own. Padding is dropped.
    size = len(tokens)
    while size and types[size - 1] == TokenType.UNUSED:
        size -= 1
    own = size
    while own and types[own - 1] in ADDED:
        own -= 1
    vocabulary = {token: index for index, token in reversed(list(enumerate(tokens[:own])))}
    if kind == "gpt2":
        tokenizer = _byte_level(vocabulary, metadata.get("merges", ()), metadata.get("pre"))
    elif kind == "llama":
        tokenizer = _sentencepiece(vocabulary, metadata)
    else:
        raise ModelError(f"the tokenizer {kind!r} is not supported; these are: gpt2, llama")
    added = [index for index in range(size) if types[index] in ADDED]
    tokenizer.add_tokens(
        [
            AddedToken(tokens[i], special=types[i] == TokenType.CONTROL, normalized=False)
            for i in added
        ]
    )
    if any(tokenizer.token_to_id(tokens[i]) != i for i in added if i >= own):
        raise ModelError("the vocabulary has the same token twice")
    if metadata.get("add_bos_token", kind == "llama" or metadata.get("pre") == "llama-bpe"):
        first = metadata["bos_token_id"]
        tokenizer.post_processor = processors.TemplateProcessing(
            "BOS $A", special_tokens=[("BOS", first)]
        )
    source: str = tokenizer.to_str()
    return source


def _byte_level(vocabulary: dict[str, int], merges: Sequence[str], pre: str | None) -> Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=pre == "llama-bpe"))
    first: Any = splitters.Digits(individual_digits=True)
    if pre in DIGITS:
        first = splitters.Split(Regex(WORDS.replace("DIGITS", DIGITS[pre])), "isolated")
    elif pre != "smollm":
        raise ModelError(
            f"the pre-tokenizer {pre!r} is not supported; these are: smollm, {', '.join(DIGITS)}"
        )
    spelling = splitters.ByteLevel(add_prefix_space=False, use_regex=pre == "smollm")
    tokenizer.pre_tokenizer = splitters.Sequence([first, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    if pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(vocabulary: dict[str, int], metadata: dict[str, Any]) -> Tokenizer:
    """SentencePiece joins the two neighbours whose union scores highest. As a list of merges, that
    is every way to cut each token in two, in order of score.
    """
    scores = metadata["scores"]
    types = metadata["token_type"]
    words = [token for token, index in vocabulary.items() if types[index] == TokenType.NORMAL]
    pairs = [
        (word[:cut], word[cut:])
        for word in sorted(words, key=lambda word: (-scores[vocabulary[word]], vocabulary[word]))
        for cut in range(1, len(word))
        if word[:cut] in vocabulary and word[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("add_space_prefix", True):
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(left=1))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
