"""Loads the library, and holds each operator as a function. ops.pyi has their signatures."""

from importlib.resources import files

import torch

from ottava._torch.dispatch import operators_in

torch.ops.load_library(str(files("ottava") / "lib" / "libottava_torch.so"))

# torch.export keeps these two whole, where it would drop an autograd Function's backward pass.
torch.library.define(
    "ottava::linear",
    "(Tensor input, Tensor weight, Tensor? bias, Tensor? state, str recipe, bool transposed) "
    "-> Tensor",
)
torch.library.define(
    "ottava::grouped_linear",
    "(Tensor input, Tensor weight, Tensor offsets, Tensor? state, str recipe, bool transposed, "
    "bool single_launch, int slot) -> Tensor",
)

# Gives [operand, token] for a weight that holds this operand, else [values]. It is how compiled
# code reaches a store: Dynamo records the call, and tracing then sees only what the store does.
torch.library.define(
    "ottava::weight_operand", "(Tensor weight, str recipe, bool transposed) -> Tensor[]"
)

globals().update({name: getattr(torch.ops.ottava, name).default for name in operators_in("ottava")})
