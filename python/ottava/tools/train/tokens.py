"""Tokenising long documents a block at a time.

A tokenizer takes about 200 bytes for each byte that it is given at once. So a document is cut where
its tokens have a boundary anyway, and each part is tokenised after the last characters of the one
before. Tokenizers treat the start of a text specially, and those characters absorb that.
"""

from collections.abc import Iterable, Iterator
from typing import Any

_MARGIN = 256  # characters on each side of a cut, which is more than a token spans


class Tokenizer:
    """Gives the tokens of a transformers tokenizer, and ends each document with end-of-text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bare, whole = self._ids("a 1"), tokenizer("a 1").input_ids
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self._before, self._after = whole[:at], whole[at + len(bare) :]
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """Yield a document's tokens in runs. A blank one has none."""
        # The first `done` tokens of `text` belong to the run before.
        text, done, start = "", 0, self._before
        for block in blocks:
            if len(text) > 4 * _MARGIN and (done or text.strip()) and (cut := self._cut(text)):
                ids, lead = self._ids(text[:cut]), text[cut - _MARGIN : cut]
                yield start + ids[done:]
                text, done, start = text[cut - _MARGIN :], len(self._ids(lead)), []
            text += block
        if done or text.strip():
            ids = start + self._ids(text)[done:] + self._after
            yield ids if ids[-1:] == self._end else ids + self._end

    def _cut(self, text: str) -> int | None:
        """Find a place near the end where what follows changes no token before it."""
        last = len(text) - _MARGIN
        places = range(last, last - _MARGIN, -1)
        for cut in sorted(places, key=lambda at: not text[at].isspace() or text[at - 1].isspace()):
            lead = self._ids(text[cut - _MARGIN : cut])
            if lead and self._ids(text[cut - _MARGIN : cut + _MARGIN])[: len(lead)] == lead:
                return cut
        return None

    def _ids(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(text, **options).input_ids)
