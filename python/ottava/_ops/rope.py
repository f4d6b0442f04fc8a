"""The shape of RoPE's result."""

from torch import Tensor

from ottava._ops.fake import register_fake


@register_fake("ottava::rope")
def _(input: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    return input.new_empty(input.shape)
