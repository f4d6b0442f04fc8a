"""Text from files, cut into training batches and a validation set."""

import hashlib
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ottava.cli import UsageError

VALIDATION_SHARE = 20  # One window in this many is held out ...
VALIDATION_TOKENS = 2**17  # ... up to this many tokens.


def text_files(paths: Sequence[Path]) -> list[Path]:
    """List the files at or under the paths; with no paths, the standard library's modules."""
    if not paths:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [file for path in paths for file in (_files_under(path) if path.is_dir() else [path])]


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            # A link to a folder above this one would repeat the text without end.
            if not folder.resolve().is_relative_to(entry.resolve()):
                yield from _files_under(entry)
        else:
            yield entry


def read_text(file: Path) -> str:
    """Read a UTF-8 file, without its byte-order mark and with plain line ends."""
    advice = "save it as UTF-8, or leave it out of --data"
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{file} is not UTF-8 text (at byte {error.start}): {advice}") from None
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text (it holds NUL bytes): {advice}")
    return text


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
        is_training = torch.ones(count, dtype=torch.bool)
        is_training[torch.arange(1, held_out + 1) * count // held_out - 1] = False
        self.validation = self._windows[~is_training]
        self._training = is_training.nonzero().flatten()
        self._seed = seed
        self._epoch = -1
        self._order = self._training

    @classmethod
    def of_bytes(cls, paths: Sequence[Path], context: int, seed: int) -> "Corpus":
        """Read the text at the paths, with each byte of its UTF-8 as a token."""
        text = bytearray()
        for file in text_files(paths):
            content = read_text(file).encode()
            text += content
            if content and not content.endswith(b"\n"):
                text += b"\n"
        source = ", ".join(map(str, paths)) or "the standard library"
        if not text or text.isspace():
            raise UsageError(f"there is no text in {source}")
        if len(text) <= 2 * context:
            raise UsageError(
                f"{source} is too short: it has {len(text)} bytes, and --context {context} "
                f"needs {2 * context + 1}"
            )
        return cls(torch.frombuffer(text, dtype=torch.uint8), context, seed)

    def batch(self, step: int, size: int) -> Tensor:
        """Return a step's windows, [size, context + 1]. Each epoch visits every window once."""
        picked = []
        position, end = step * size, (step + 1) * size
        while position < end:
            epoch, offset = divmod(position, len(self._training))
            picked.append(self._shuffled(epoch)[offset : offset + end - position])
            position += len(picked[-1])
        return self._windows[torch.cat(picked)]

    def _shuffled(self, epoch: int) -> Tensor:
        if epoch != self._epoch:
            # The odd multiplier keeps one seed's later epochs apart from the next seed's first.
            generator = torch.Generator().manual_seed((self._seed + epoch * 0x9E3779B1) % 2**32)
            self._order = self._training[torch.randperm(len(self._training), generator=generator)]
            self._epoch = epoch
        return self._order
