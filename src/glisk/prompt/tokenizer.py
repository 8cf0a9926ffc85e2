"""A checkpoint's tokenizer, extended to tell typed text from control tokens."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

import tokenizers
from tokenizers import normalizers

from glisk.errors import InputError, ModelError, one_line

SHORT_TEXT = 1000  # Bytes that are encoded sooner than they could be handed to a thread.

# `escape` breaks a typed control token up with BREAK, so that it is not recognised. Recognition
# comes before normalisation, and there the mark is removed again: the text is encoded as typed, in
# one pass with its surroundings. The mark is a Unicode noncharacter, and escapes itself.
MARK = "\ufdd0"
BREAK = MARK + "\ufdd1"
TYPED_MARK = MARK + "\ufdd2"

CACHED_TOKENS = 16_384  # The bytes of this many are cached. A grammar asks for all tokens.


class Tokenizer:
    """Encodes and decodes text with the tokenizer.json that `source` holds.

    `markers` are strings to be protected like control tokens. `template` shows which of the added
    tokens have a role although they are not flagged special. `markup` is taken as special. `extra`
    has control tokens to add after the last, by id.
    """

    def __init__(
        self,
        source: str,
        markers: Iterable[str] = (),
        template: str = "",
        markup: Collection[str] = (),
        extra: Mapping[int, str] | None = None,
    ) -> None:
        try:
            inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"tokenizer.json is not valid: {one_line(error)}") from error
        inner.no_truncation()
        inner.no_padding()
        if extra:
            new_ids = range(inner.get_vocab_size(), max(extra) + 1)
            inner.add_special_tokens([extra.get(index, f"[PAD{index}]") for index in new_ids])
        self._inner = inner
        self._added = inner.get_added_tokens_decoder()
        self.special_ids = frozenset(
            i for i, token in self._added.items() if token.special or token.content in markup
        )
        self._byte_level = "ByteLevel" in repr(inner.decoder)
        self.token_bytes = functools.lru_cache(CACHED_TOKENS)(self._token_bytes)
        control = [token for token in self._added.values() if self._is_control(token, template)]
        self._remove_marks_after_recognition(control)
        protected = [*markers, *(token.content for token in control)]
        self._control = {text for text in protected if len(text) > 1}
        self._control_prefixes = {text[:n] for text in self._control for n in range(1, len(text))}
        self._control_lengths = sorted({len(text) for text in self._control})
        starts = "|".join(map(re.escape, {text[:2] for text in self._control}))
        self._control_start = re.compile(f"(?=(?:{starts}))" if starts else "(?!)")

    def _is_control(self, token: tokenizers.AddedToken, template: str) -> bool:
        """Tells control tokens from added ones that can be spelled, like Gemma's newlines."""
        if token.special:
            return True
        if not token.content.strip():
            return False
        return self._inner.model.token_to_id(token.content) is None or token.content in template

    def _remove_marks_after_recognition(self, control: list[tokenizers.AddedToken]) -> None:
        """Makes control tokens be recognised before normalisation, which then removes the marks."""
        verbatim = [
            tokenizers.AddedToken(
                t.content, normalized=False, lstrip=t.lstrip, rstrip=t.rstrip, special=t.special
            )
            for t in control
            if t.normalized
        ]
        if verbatim:  # All at once, because each call rebuilds the matcher.
            self._inner.add_tokens(verbatim)
        steps = [normalizers.Replace(BREAK, ""), normalizers.Replace(TYPED_MARK, MARK)]
        if self._inner.normalizer:
            steps.append(self._inner.normalizer)
        self._inner.normalizer = normalizers.Sequence(steps)

    def begins_with_control(self, text: str) -> bool:
        return any(text[:length] in self._control for length in self._control_lengths)

    def unescape(self, text: str) -> str:
        return text.replace(BREAK, "").replace(TYPED_MARK, MARK)

    def escape(self, text: str) -> str:
        """Returns text in which no control token is found, whatever is put after it."""
        text = text.replace(MARK, TYPED_MARK)
        starts = {
            at
            for at in (match.start() for match in self._control_start.finditer(text))
            if any(text[at : at + length] in self._control for length in self._control_lengths)
        }
        end = len(text.rstrip())  # Templates may trim.
        tail = range(max(0, end - max(self._control_lengths, default=0)), end)
        starts |= {at for at in tail if text[at:end] in self._control_prefixes}
        cuts = [0, *sorted(at + 1 for at in starts), len(text)]
        return BREAK.join(text[start:stop] for start, stop in pairwise(cuts))

    def encode_marked(
        self, text: str, offsets: Sequence[int], *, add_bos: bool
    ) -> tuple[list[int], list[int]]:
        """Returns token ids, and the index of the token at each of these character offsets."""
        encoding = self._encode(text, adds_special_tokens=add_bos)
        if not offsets:
            return encoding.ids, []
        ends = [end for _, end in encoding.offsets]
        indices = []
        index = 0
        for offset in offsets:
            while ends[index] <= offset:
                index += 1
            indices.append(index)
        return encoding.ids, indices

    def encode_typed(self, *texts: str) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair, with the special tokens, and their token types."""
        encoding = self._encode(*texts, adds_special_tokens=True)
        return encoding.ids, encoding.type_ids

    def token_ends(self, text: str) -> list[int]:
        """Returns the character offset at which each token ends."""
        return [end for _, end in self._encode(text, adds_special_tokens=False).offsets]

    def _encode(
        self, text: str, second: str | None = None, *, adds_special_tokens: bool
    ) -> tokenizers.Encoding:
        try:
            size = len((text + (second or "")).encode())
        except UnicodeEncodeError as error:
            raise InputError("the text has half of a UTF-16 surrogate pair") from error
        if size < SHORT_TEXT:
            return self._inner.encode(text, second, add_special_tokens=adds_special_tokens)
        given = text if second is None else (text, second)
        # The batch form lets other threads run meanwhile.
        return self._inner.encode_batch([given], add_special_tokens=adds_special_tokens)[0]

    @functools.cached_property
    def max_token_length(self) -> int:
        """An upper bound on a token's length in characters."""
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
        """Returns bytes that may be part of a character, or none for an id that only pads."""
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
    """Maps byte-level BPE's characters to bytes. Unprintable Latin-1 is shown from U+0100 on."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    shown = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return shown | {chr(256 + i): byte for i, byte in enumerate(hidden)}
