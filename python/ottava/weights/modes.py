"""Changing how a Parameter is held, while it stays the same object."""

from typing import Any

import torch
from torch import Tensor, nn

from ottava._interrupts import Uninterrupted
from ottava._torch.dtensor import local_part
from ottava._torch.tensors import gradient_node, swap_contents
from ottava.recipe import Recipe
from ottava.weights.dither import Dither, is_coarse
from ottava.weights.packed import Packed
from ottava.weights.tensor import STORES, Float8Weight, wrap

MODES = ("plain", *STORES)

_SHARED = "_fp8_shared"  # an attribute of a Parameter; see `share`


def mode_of(weight: Tensor) -> str:
    """One of `MODES`; for a DTensor, that of its shard."""
    local = local_part(weight)
    return local.store.mode if isinstance(local, Float8Weight) else "plain"


def check_mode(mode: str, recipe: Recipe) -> None:
    """Refuses an unknown mode, and one that the recipe leaves nothing to hold."""
    if mode not in MODES:
        raise ValueError(f"weights must be one of {MODES}, not {mode!r}")
    if mode != "plain" and (recipe.weight is None or recipe.weight.scale == "delayed"):
        raise ValueError(
            f"weights={mode!r} needs a recipe that casts the weight by its own values, "
            "not by a delayed scale and not leaving it in high precision"
        )


def check_holdable(weight: Tensor, mode: str, name: str = "this weight") -> None:
    """Refuses a tensor that `hold` cannot put in `mode`."""
    if mode == "plain" == mode_of(weight):
        return
    if hasattr(weight, "device_mesh"):
        raise ValueError(f"{name} is already sharded: choose weights= before sharding the model")
    if not isinstance(weight, nn.Parameter) or type(weight) not in (nn.Parameter, Float8Weight):
        raise ValueError(
            f"{name} is a {type(weight).__name__}, and weights={mode!r} needs an ordinary "
            "Parameter: exclude its layer"
        )


def share(weight: Tensor) -> None:
    """Marks a weight that is also read in high precision, as by a tied embedding."""
    vars(weight)[_SHARED] = True


def hold(weight: Tensor, mode: str, recipe: Recipe, transposed: bool = False) -> None:
    """Puts a Parameter in one of `MODES`, in place. `transposed` says that it is [in, out].

    A frozen weight is packed without its remainder, also if it was packed before, unless shared.
    """
    codes_suffice = not weight.requires_grad and _SHARED not in vars(weight)
    _hold(weight, mode, recipe, transposed, one_byte=codes_suffice)


def refit(weight: Tensor, recipe: Recipe, transposed: bool) -> None:
    """Holds a weight for another recipe, in the mode and the bytes that it has."""
    if isinstance(weight, Float8Weight) and isinstance(weight, nn.Parameter):
        _hold(weight, weight.store.mode, recipe, transposed, weight.is_one_byte)


def _hold(weight: Tensor, mode: str, recipe: Recipe, transposed: bool, one_byte: bool) -> None:
    check_mode(mode, recipe)
    check_holdable(weight, mode)
    with torch.inference_mode(False):
        if mode == "plain":
            if isinstance(weight, Float8Weight):
                cached = weight.store.mode == "cached"
                become(weight, nn.Parameter(weight.export() if cached else weight.read()))
        elif not _is_held(weight, mode, recipe, transposed):
            if isinstance(weight, Float8Weight):
                dither = weight.store.spec.dither
            else:
                dither = Dither(is_coarse(weight))
            become(weight, wrap(weight, mode, recipe.text, transposed, dither))
    if isinstance(weight, Float8Weight) and isinstance(weight.store, Packed):
        if one_byte:
            weight.store.drop_remainder()
        else:
            weight.store.ensure_remainder()


def _is_held(weight: Tensor, mode: str, recipe: Recipe, transposed: bool) -> bool:
    if not (isinstance(weight, Float8Weight) and weight.is_whole and weight.store.mode == mode):
        return False
    return (weight.store.spec.recipe, weight.store.spec.transposed) == (recipe.text, transposed)


def become(weight: Any, other: Tensor) -> None:
    """Gives a Parameter the type and contents of `other`, which is used up."""
    same_type = isinstance(weight, Float8Weight) and isinstance(other, Float8Weight)
    if same_type and weight.is_meta == other.is_meta:
        with Uninterrupted():
            weight.take_over(other)
        return
    attributes = weight.attributes() if isinstance(weight, Float8Weight) else vars(weight)
    other = nn.Parameter(other, weight.requires_grad)
    if weight.grad_dtype != weight.dtype:
        other.grad_dtype = weight.grad_dtype
    other.grad = weight.grad
    node = gradient_node(weight)
    with Uninterrupted():
        swap_contents(weight, other, attributes)
        if node is not None:
            node.register_prehook(_refuse_old_graph)


def _refuse_old_graph(*_: object) -> None:
    raise RuntimeError("a weight changed its mode after this forward pass; run the pass again")
