"""`quantize` of a matrix, rows x columns, with each cast that a recipe uses."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

import ottava
from ottava.recipe import Cast, Recipe
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, compiled
from ottava.tools.bench.peers import torchao_cast


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((256, 256))]
    large = [(16384, 14336)] if options.device.type == "cuda" else []
    return [
        *map(Shape, [*large, (16384, 4096), (4096, 4096), (128, 128), (1, 4096), (4092, 1001)]),
        Shape((4096, 4096), "transposed"),
        Shape((4096, 4096), "sliced"),
    ]


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    rows, columns = shape.sizes
    x = options.random(rows, columns, shape.layout)
    seen: set[Cast] = set()
    for name in options.recipes:
        recipe = Recipe.named(name)
        for operand, cast in (("X", recipe.input), ("W", recipe.weight)):
            if cast and cast not in seen:
                seen.add(cast)
                for both in (False, True):
                    label = f"{name} {operand}{', both' if both else ''}"
                    yield cast_case(label, cast, x, both, options)


def cast_case(name: str, cast: Cast, x: Tensor, both_layouts: bool, options: Options) -> Case:
    def ours(compile: bool = False) -> Job:
        # A delayed cast is one whose scale is known before the tensor is read.
        scale = x.abs().max().float() / 448 if cast.scale == "delayed" else cast.scale

        def quantize(matrix: Tensor) -> object:
            return ottava.quantize(
                matrix, cast.format, cast.block, scale, both_layouts=both_layouts
            )

        return partial(compiled(quantize) if compile else quantize, x)

    def torchao(compile: bool) -> Job:
        one_layout = torchao_cast(cast)

        def peer(matrix: Tensor) -> object:
            if both_layouts:
                return one_layout(matrix), one_layout(matrix.t().contiguous())
            return one_layout(matrix)

        return partial(compiled(peer) if compile else peer, x)

    contenders: dict[str, Contender] = {
        "ottava": ours,
        "ottava compiled": partial(ours, compile=True),
        "torchao": partial(torchao, compile=False),
        "torchao compiled": partial(torchao, compile=True),
    }
    return Case(name, contenders, x.numel() * (x.element_size() + 1 + both_layouts))
