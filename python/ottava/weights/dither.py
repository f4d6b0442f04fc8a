"""Which dither a weight is rounded under; see include/ottava/dither.h."""

from typing import NamedTuple

from torch import Tensor

from ottava._ops import ops
from ottava._torch.compiler import setup_code

_SAMPLE_RUNS, _RUN = 512, 256


class Dither(NamedTuple):
    """A weight's thresholds for rounding. The default suits weights born in fp32, bf16 or fp16.

    Attributes:
        wide: whether the thresholds span a whole gap, as weights that were born in FP8 need.
        origin: the row and column at which a tensor-parallel shard starts in its weight.
    """

    wide: bool = False
    origin: tuple[int, int] = (0, 0)

    def added_to(self, cast: str) -> str:
        """The text of a weight's cast with this dither."""
        if self == Dither():
            return cast
        return f"{cast}/{'wide' if self.wide else 'narrow'}@{self.origin[0]}x{self.origin[1]}"


@setup_code
def is_coarse(values: Tensor) -> bool:
    """Whether these values need a wide dither. Waits for the device."""
    sample = values.detach().reshape(-1)
    if sample.is_meta or type(sample) is not Tensor:  # a fake tensor has no values either
        return False
    if len(sample) > _SAMPLE_RUNS * _RUN:
        sample = sample.unfold(0, _RUN, len(sample) // _SAMPLE_RUNS)
    return ops.is_coarse(sample.cpu())
