"""`dequantize` of a matrix, rows x columns, from each recipe's cast of the input."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ottava import Float8Tensor
from ottava.recipe import Recipe
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, Unavailable, compiled
from ottava.tools.bench.suites import cast
from ottava.tools.bench.suites.product import quantized


def shapes(options: Options) -> list[Shape]:
    return [shape for shape in cast.shapes(options) if shape.layout != "sliced"]


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    rows, columns = shape.sizes
    transposed = shape.layout == "transposed"
    x = options.random(columns, rows) if transposed else options.random(rows, columns)

    def ours(q: Float8Tensor, compile: bool = False) -> Job:
        def decode(q: Float8Tensor) -> Tensor:
            return q.dequantize(options.dtype)

        return partial(compiled(decode) if compile else decode, q)

    def in_torch(q: Float8Tensor, compile: bool = False) -> Job:
        down, across = q.scales.shape
        if q.format != "e4m3":
            raise Unavailable("torch has no such format")
        if any(n % side for n, side in zip(shape.sizes, q.block or (1, 1), strict=True)):
            raise Unavailable("broadcasting needs whole blocks")

        def decode(codes: Tensor, scales: Tensor) -> Tensor:
            blocks = codes.float().reshape(down, rows // down, across, columns // across)
            return (blocks * scales[:, None, :, None]).to(options.dtype).reshape(rows, columns)

        codes = q.codes.view(torch.float8_e4m3fn)
        return partial(compiled(decode) if compile else decode, codes, q.scales.float())

    for name in options.recipes:
        spec = Recipe.named(name).input
        assert spec
        q = quantized(x, spec, flip=True).t() if transposed else quantized(x, spec)
        contenders: dict[str, Contender] = {
            "ottava": partial(ours, q),
            "ottava compiled": partial(ours, q, compile=True),
            "torch": partial(in_torch, q),
            "torch compiled": partial(in_torch, q, compile=True),
        }
        yield Case(name, contenders, x.numel() * (1 + x.element_size()))
