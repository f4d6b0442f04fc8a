"""A norm with q, k and v, and one with a SwiGLU, forward and backward: tokens x width x hidden."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ottava
from ottava.fused import GatedMLP, Projections
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, compiled
from ottava.tools.bench.floor import layer_products
from ottava.tools.bench.peers import torchao_model

EPSILON = 1e-5


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((64, 128, 128))]
    llama_3_8b = [(16384, 4096, 14336)] if options.device.type == "cuda" else []
    common = [(2048, 1024, 3584), (256, 256, 896), (1, 1024, 3584), (1023, 500, 1001)]
    return [*map(Shape, llama_3_8b + common), Shape((256, 256, 896), "sliced")]


class PlainBlock(nn.Module):
    """The same work in PyTorch's own modules."""

    def __init__(self, width: int, sizes: tuple[int, ...], gated: bool) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, EPSILON)
        self.layers = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)
        self.down = nn.Linear(sizes[0], width, bias=False) if gated else None

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        x = self.norm(x)
        outputs = [layer(x) for layer in self.layers]
        return outputs if self.down is None else self.down(F.silu(outputs[0]) * outputs[1])


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    _, width, hidden = shape.sizes
    keys = max(width // 4, 1)
    for recipe in options.recipes:
        yield block_case(recipe, (width, keys, keys), False, shape, options)
        yield block_case(recipe, (hidden, hidden), True, shape, options)


def block_case(
    recipe: str, sizes: tuple[int, ...], gated: bool, shape: Shape, options: Options
) -> Case:
    tokens, width, hidden = shape.sizes
    plain = partial(PlainBlock, width, sizes, gated)

    def fused() -> nn.Module:
        norm = nn.RMSNorm(width, EPSILON)
        if gated:
            return GatedMLP(width, hidden, norm=norm, recipe=recipe)
        return Projections(width, sizes, norm=norm, recipe=recipe)

    def contender(
        build: Callable[[], nn.Module],
        convert: Callable[[nn.Module, str], nn.Module] | None = None,
        compile: bool = False,
    ) -> Contender:
        def prepare() -> Job:
            block = build().to(options.device, options.dtype)
            block = block if convert is None else convert(block, recipe)
            x = options.random(tokens, width, shape.layout).requires_grad_()
            gradients = [options.random(tokens, size) for size in ((width,) if gated else sizes)]
            sources = (x, *block.parameters())
            torch.autograd.grad(block(x), sources, gradients)
            ottava.sync_scales(
                block
            )  # Delayed scaling has a history in all of a run but the start.
            forward = compiled(block) if compile else block
            return lambda: torch.autograd.grad(forward(x), sources, gradients)

        return prepare

    contenders = {
        "ottava": contender(fused),
        "ottava compiled": contender(fused, compile=True),
        "ottava unfused": contender(plain, ottava.convert),
        options.dtype_name: contender(plain),
        f"{options.dtype_name} compiled": contender(plain, compile=True),
        "torchao": contender(plain, torchao_model),
        "torchao compiled": contender(plain, torchao_model, compile=True),
    }
    # Between them, the layers' products are as large as those of one layer this wide.
    outputs = sum(sizes) + (hidden if gated else 0)
    cast_bytes = (tokens * width + width * outputs + tokens * outputs) * (
        options.dtype.itemsize + 2
    )
    products = partial(layer_products, tokens, width, outputs, options)
    name = f"{recipe} {'SwiGLU' if gated else 'q, k, v'}"
    return Case(name, contenders, cast_bytes, products, weigh=True)
