"""Rebuilds tokenizer.json from a GGUF file's vocabulary."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from gguf.constants import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from glisk.errors import ModelError
from glisk.utils.types import Json

Pairs: TypeAlias = list[tuple[str, str]]

CONTROL = TokenType.CONTROL
ADDED = (CONTROL, TokenType.USER_DEFINED)


class PreTokenizer(NamedTuple):
    """A way of cutting text into words, which a file only names."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the one before has left.
    whole_words: bool = False  # A word that is a token is not merged from its bytes.
    composes: bool = False  # Unicode's NFC.
    adds_bos: bool = False


def _words(letter: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|{SPACES}"
    )


SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|"
HUNYUAN = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES
)
KIMI_UPPER, KIMI_LOWER = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (UPPER, LOWER))
KIMI = (
    rf"\p{{Han}}+|{LEAD}(?:{KIMI_UPPER}*{KIMI_LOWER}+|{KIMI_UPPER}+{KIMI_LOWER}*)"
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "smollm": PreTokenizer((r"\p{N}", GPT2)),
        "gpt-2": PreTokenizer((GPT2,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_words(r"\p{L}", ""),), composes=True),
        "qwen35": PreTokenizer((_words(r"\p{L}\p{M}", ""),), composes=True),
        "llama-bpe llama3 llama-v3 falcon3": PreTokenizer(
            (_words(r"\p{L}", "{1,3}"),), whole_words=True, adds_bos=True
        ),
        "glm4 glm5": PreTokenizer((_words(r"\p{L}", "{1,3}"),), whole_words=True),
        "tekken pixtral": PreTokenizer((TEKKEN + SPACES,), whole_words=True, adds_bos=True),
        "kimi-k2": PreTokenizer((KIMI,), whole_words=True),
        "hunyuan": PreTokenizer((_words(r"\p{L}", ""),)),
        "hunyuan-dense": PreTokenizer((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", HUNYUAN)),
    }.items()
    for name in names.split()
}


def tokenizer_json(metadata: Json) -> str:
    """Returns the text of tokenizer.json, given the metadata under "tokenizer.ggml."."""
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
    adds_bos = kind != "gpt2"
    if kind == "gpt2":
        pre_tokenizer = _pre_tokenizer(metadata.get("pre"))
        adds_bos = pre_tokenizer.adds_bos
        tokenizer = _byte_level(vocabulary, _pairs(metadata.get("merges", ())), pre_tokenizer)
    elif kind == "llama":
        tokenizer = _sentencepiece(vocabulary, _pairs_by_score(vocabulary, metadata), metadata)
    elif kind == "gemma4":
        tokenizer = _sentencepiece(vocabulary, _pairs(metadata["merges"]), metadata)
    else:
        raise ModelError(f"the tokenizer {kind!r} is not supported; these are: gpt2, llama, gemma4")
    added = [index for index in range(size) if types[index] in ADDED]
    tokenizer.add_tokens(
        [AddedToken(tokens[i], special=types[i] == CONTROL, normalized=False) for i in added]
    )
    if any(tokenizer.token_to_id(tokens[i]) != i for i in added if i >= own):
        raise ModelError("the vocabulary has the same token twice")
    adds = {"bos": metadata.get("add_bos_token", adds_bos), "eos": metadata.get("add_eos_token")}
    if ends := {name: metadata[f"{name}_token_id"] for name in adds if adds[name]}:
        template = [part for part in ("bos", "$A", "eos") if adds.get(part, True)]
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=list(ends.items())
        )
    source: str = tokenizer.to_str()
    return source


def _pre_tokenizer(name: object) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        known = ", ".join(PRE_TOKENIZERS)
        raise ModelError(f"the pre-tokenizer {name!r} is not supported; these are: {known}")
    return PRE_TOKENIZERS[str(name)]


def _pairs(merges: Sequence[str]) -> Pairs:
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]


def _byte_level(vocabulary: dict[str, int], pairs: Pairs, pre_tokenizer: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=pre_tokenizer.whole_words))
    patterns = map(Regex, pre_tokenizer.patterns)
    steps: list[Any] = [pre_tokenizers.Split(pattern, "isolated") for pattern in patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if pre_tokenizer.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _pairs_by_score(vocabulary: dict[str, int], metadata: Json) -> Pairs:
    """Returns SentencePiece's model as a list of merges. It joins the two neighbours whose union
    scores highest, so the list has every way to cut each token in two, in order of score.
    """
    scores = metadata["scores"]
    types = metadata["token_type"]
    words = [token for token, index in vocabulary.items() if types[index] == TokenType.NORMAL]
    return [
        (word[:cut], word[cut:])
        for word in sorted(words, key=lambda word: (-scores[vocabulary[word]], vocabulary[word]))
        for cut in range(1, len(word))
        if word[:cut] in vocabulary and word[cut:] in vocabulary
    ]


def _sentencepiece(vocabulary: dict[str, int], pairs: Pairs, metadata: Json) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("add_space_prefix", True):
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(left=1))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer
