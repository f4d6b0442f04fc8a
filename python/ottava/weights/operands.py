"""Any weight as the layer's operators take it: plain, cached, packed, or gathered by FSDP2."""

import torch
from torch import Tensor

from ottava._ops import ops
from ottava.weights.store import OperandParts
from ottava.weights.tensor import Float8Weight


def forward_operand(weight: Tensor, recipe: str, transposed: bool = False) -> OperandParts:
    """The `weight` and `weight_scales` of fprop; call it where grad mode is off.

    Args:
        weight: a matrix, or a tensor whose leading axes together are its rows.
        recipe: the text of the recipe as the weight's device runs it.
        transposed: whether that matrix is [in, out].
    """
    return _operand(weight, recipe, transposed, transposed)


def backward_operand(weight: Tensor, recipe: str, transposed: bool = False) -> OperandParts:
    """The `weight` and `weight_scales` of dgrad: the FP8 transpose, or else the weight itself."""
    return _operand(weight, recipe, not transposed, transposed)


def _operand(weight: Tensor, recipe: str, fp8_transposed: bool, transposed: bool) -> OperandParts:
    if isinstance(weight, Float8Weight):
        if torch.compiler.is_compiling():
            weight, *token = ops.weight_operand(weight, recipe, fp8_transposed)
            if weight.dtype == torch.uint8:
                return weight, token[0] if token else None
        elif operand := weight.fp8_operand(recipe, fp8_transposed):
            return operand[0], None  # calls run in order here, without the token
        else:
            weight = weight.read()
    elif hasattr(type(weight), "fp8_operand"):  # the compiler hides it on the tensor
        gathered: OperandParts = weight.fp8_operand(recipe, fp8_transposed)  # type: ignore[attr-defined]
        return gathered
    if weight.ndim > 2:
        weight = weight.flatten(0, -2)
    return weight.t() if transposed else weight, None
