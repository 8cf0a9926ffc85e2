"""A checkpoint's tokenizer, taught to tell typed text from control tokens."""

import functools
import re
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import normalizers

from glisk.errors import InputError, ModelError, one_line

# `escape` breaks a typed control token up with BREAK, so that it is not recognised. Recognition
# comes before normalisation, and there the mark is removed again: the text is encoded as typed, in
# one pass with its surroundings. The mark is a Unicode noncharacter, and escapes itself.
MARK = "\ufdd0"
BREAK, TYPED_MARK = MARK + "\ufdd1", MARK + "\ufdd2"

SPELLED_TOKENS = 16_384  # Whose bytes are remembered. A grammar asks for the whole vocabulary.


class Tokenizer:
    """`markers` are strings to be protected like control tokens. `template` shows which of the
    added tokens have a role although they are not flagged special.
    """

    def __init__(self, source: str, markers: Iterable[str] = (), template: str = "") -> None:
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"tokenizer.json is not valid: {one_line(error)}") from error
        inner.no_truncation()
        inner.no_padding()
        self._added = inner.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self._byte_level = "ByteLevel" in repr(inner.decoder)
        self.token_bytes = functools.lru_cache(SPELLED_TOKENS)(self._token_bytes)
        # Added tokens that the model could spell anyway, like Gemma's "\n\n", are plain vocabulary.
        control = [
            token
            for token in self._added.values()
            if token.special
            or (
                token.content.strip()
                and (inner.model.token_to_id(token.content) is None or token.content in template)
            )
        ]
        for token in control:
            if token.normalized:
                flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
                inner.add_tokens([tokenizers.AddedToken(token.content, normalized=False, **flags)])
        steps = [normalizers.Replace(BREAK, ""), normalizers.Replace(TYPED_MARK, MARK)]
        inner.normalizer = normalizers.Sequence(steps + [n for n in [inner.normalizer] if n])
        self._control = {t for t in [*markers, *(token.content for token in control)] if t[1:]}
        self._beginnings = {text[:n] for text in self._control for n in range(1, len(text))}
        self._longest = max(map(len, self._control), default=0)
        firsts = "|".join(map(re.escape, {text[:2] for text in self._control}))
        self._suspect = re.compile(f"(?=(?:{firsts}))" if firsts else "(?!)")
        self._lengths = sorted(set(map(len, self._control)))

    def escape(self, text: str) -> str:
        """Makes text that no control token is found in, whatever is put after it."""
        text = text.replace(MARK, TYPED_MARK)
        cuts = {
            at + 1
            for at in (match.start() for match in self._suspect.finditer(text))
            if any(text[at : at + length] in self._control for length in self._lengths)
        }
        end = len(text.rstrip())  # Templates may trim.
        unfinished = range(max(0, end - self._longest), end)
        cuts |= {at + 1 for at in unfinished if text[at:end] in self._beginnings}
        edges = sorted(cuts)
        return BREAK.join(text[a:b] for a, b in zip([0, *edges], [*edges, len(text)], strict=True))

    def encode_marked(
        self, text: str, offsets: Sequence[int], *, add_bos: bool
    ) -> tuple[list[int], list[int]]:
        """Token ids, and the index of the token at each of these character offsets."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("the text has half of a UTF-16 surrogate pair") from error
        # The batch form lets other threads run meanwhile.
        encoding = self._inner.encode_batch([text], add_special_tokens=add_bos)[0]
        if not offsets:
            return encoding.ids, []
        ends = [end for _, end in encoding.offsets]
        places, place = [], 0
        for offset in offsets:
            while ends[place] <= offset:
                place += 1
            places.append(place)
        return encoding.ids, places

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self._inner.get_vocab()))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def token_text(self, token_id: int) -> str:
        found: str | None = self._inner.id_to_token(token_id)
        return found or ""

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._inner.decode(list(token_ids), skip_special_tokens=False)
        return text

    def _token_bytes(self, token_id: int) -> bytes:
        """May be part of a character. Empty for the unused ids that pad some vocabularies."""
        text = self.token_text(token_id)
        if token_id in self._added and self._byte_level:
            return text.encode()
        if self._byte_level:
            return bytes(_byte_alphabet()[character] for character in text)
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes([int(text[3:5], 16)])
        return text.replace("▁", " ").encode()


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE shows printable Latin-1 bytes as themselves, and the others from U+0100 on."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    shown = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return shown | {chr(256 + i): byte for i, byte in enumerate(hidden)}
