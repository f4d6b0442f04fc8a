"""`matmul` of operands that are quantised already: rows x depth x columns, in each recipe."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import ottava
from ottava.recipe import Cast, Recipe
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, compiled
from ottava.tools.bench.floor import bare_product


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((128, 128, 128))]
    large = [(16384, 4096, 14336)] if options.device.type == "cuda" else []
    common = [(16384, 1024, 1024), (2048, 1024, 1024), (1, 4096, 4096), (1023, 1001, 501)]
    return [*map(Shape, large + common), Shape((2048, 1024, 1024), "transposed")]


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    rows, depth, columns = shape.sizes
    x, weight = options.random(rows, depth, shape.layout), options.random(columns, depth)

    def multiply(a: ottava.Float8Tensor, b: ottava.Float8Tensor) -> Tensor:
        return ottava.matmul(a, b, dtype=options.dtype)

    def ours(input_cast: Cast, weight_cast: Cast, compile: bool = False) -> Job:
        if shape.layout == "transposed":  # Quantising alone would make the rows contiguous.
            a = quantized(x.t(), input_cast, flip=True).t()
        else:
            a = quantized(x, input_cast)
        function = compiled(multiply) if compile else multiply
        return partial(function, a, quantized(weight, weight_cast).t())

    products = partial(bare_product, rows, depth, columns, options)
    for name in options.recipes:
        recipe = Recipe.named(name)
        assert recipe.input
        assert recipe.weight
        contenders: dict[str, Contender] = {
            "ottava": partial(ours, recipe.input, recipe.weight),
            "ottava compiled": partial(ours, recipe.input, recipe.weight, compile=True),
            options.dtype_name: lambda: partial(torch.mm, x, weight.t()),
        }
        yield Case(name, contenders, 0, products)


def quantized(matrix: Tensor, cast: Cast, flip: bool = False) -> ottava.Float8Tensor:
    """Return the matrix in a recipe's cast, or with `flip` in that cast's transposed blocks."""
    block = (cast.block[1], cast.block[0]) if flip and cast.block else cast.block
    scale = "amax" if cast.scale == "delayed" else cast.scale
    return ottava.quantize(matrix, cast.format, block, scale)
