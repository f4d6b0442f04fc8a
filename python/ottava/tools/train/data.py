"""Text from files, cut into training batches and a validation set."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ottava.tools.errors import UsageError
from ottava.tools.train.text import Documents

VALIDATION_SHARE = 20  # One window in this many is held out ...
VALIDATION_TOKENS = 2**17  # ... up to this many tokens.


class Corpus:
    """Tokens cut into windows of `context` inputs and one more target.

    A batch depends on the seed and the step alone, so a resumed run and a twin see the same data.
    """

    def __init__(
        self, tokens: Tensor, context: int, seed: int, validation_tokens: int = VALIDATION_TOKENS
    ) -> None:
        self.size = len(tokens)
        self.fingerprint = hashlib.sha256(tokens.numpy().data).hexdigest()
        self._windows = tokens.unfold(0, context + 1, context)
        count = len(self._windows)
        held_out = max(1, min(count // VALIDATION_SHARE, validation_tokens // context))
        positions = torch.arange(1, held_out + 1) * count // held_out - 1
        self.validation = self._windows[positions]
        # How many training windows come before each held-out one.
        self._gaps = positions - torch.arange(held_out)
        self._order = torch.empty(
            count - held_out, dtype=torch.int32 if count < 2**31 else torch.int64
        )
        self._seed = seed
        self._epoch = -1

    @classmethod
    def of_bytes(cls, paths: Sequence[Path], context: int, seed: int) -> "Corpus":
        """Read the text at the paths, with each byte of its UTF-8 as a token."""
        # Beside its bytes, a window takes four for its place in the order.
        documents = Documents(paths, cost=1 + math.ceil(4 / context))
        text = bytearray()
        for document in documents:
            for block in document:
                text += block.encode()
            if text and not text.endswith(b"\n"):
                text += b"\n"
        if not text or text.isspace():
            raise UsageError(f"there is no text in {documents.source}")
        if len(text) <= 2 * context:
            raise UsageError(
                f"{documents.source} is too short: it has {len(text)} bytes, and "
                f"--context {context} needs {2 * context + 1}"
            )
        return cls(torch.frombuffer(text, dtype=torch.uint8), context, seed)

    def batch(self, step: int, size: int) -> Tensor:
        """Return a step's windows, [size, context + 1]. Each epoch visits every window once."""
        picked = []
        position, end = step * size, (step + 1) * size
        while position < end:
            epoch, offset = divmod(position, len(self._order))
            picked.append(
                self._shuffled(epoch)[offset : offset + end - position].to(torch.int64, copy=True)
            )
            position += len(picked[-1])
        chosen = torch.cat(picked)
        return self._windows[chosen + torch.searchsorted(self._gaps, chosen, right=True)]

    def _shuffled(self, epoch: int) -> Tensor:
        if epoch != self._epoch:
            # The odd multiplier keeps one seed's later epochs apart from the next seed's first.
            generator = torch.Generator().manual_seed((self._seed + epoch * 0x9E3779B1) % 2**32)
            torch.randperm(len(self._order), generator=generator, out=self._order)
            self._epoch = epoch
        return self._order
