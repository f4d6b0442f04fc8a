"""The shapes of the operators for sums over ranks in scaled fp16."""

import torch
from torch import Tensor

from ottava._ops.fake import register_fake, register_without_result
from ottava._ops.layout import SCALED_FP16_BLOCK, block_grid, matrix_shape

register_without_result("ottava::decode_scaled_fp16")


@register_fake("ottava::propose_exponents")
def _(values: Tensor) -> Tensor:
    grid = block_grid((1, SCALED_FP16_BLOCK), *matrix_shape(values.shape))
    return values.new_empty(grid, dtype=torch.uint8)


@register_fake("ottava::encode_scaled_fp16")
def _(values: Tensor, exponents: Tensor, terms: int) -> Tensor:
    return values.new_empty(matrix_shape(values.shape), dtype=torch.float16)
