"""A layer's forward and backward passes, tokens x inputs x outputs, in each recipe."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import ottava
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, compiled
from ottava.tools.bench.floor import layer_products
from ottava.tools.bench.peers import torchao_linear

# The merged q, k and v; the attention output; the merged gate and up; the down projection.
LLAMA_3_8B = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((128, 128, 128))]
    gpu = [*((16384, *sizes) for sizes in LLAMA_3_8B), (2048, 2048, 2048)]
    common = [(tokens, 1024, 1024) for tokens in (16384, 2048, 1)]
    common += [(256, 256, 256), (16, 16, 16), (1023, 1001, 501)]
    return [
        *map(Shape, gpu + common if options.device.type == "cuda" else common),
        Shape((2048, 1024, 1024), "transposed"),
        Shape((2048, 1024, 1024), "sliced"),
    ]


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    tokens, inputs, outputs = shape.sizes
    x = options.random(tokens, inputs, shape.layout).requires_grad_()
    grad_output = options.random(tokens, outputs)

    def contender(convert: Callable[[nn.Linear], nn.Module], compile: bool = False) -> Contender:
        def prepare() -> Job:
            plain = nn.Linear(inputs, outputs, False, options.device, options.dtype)
            return training_pass(convert(plain), x, grad_output, compile)

        return prepare

    # X, W and dY are each read once and written in two layouts.
    elements = tokens * inputs + inputs * outputs + tokens * outputs
    cast_bytes = elements * (x.element_size() + 2)
    for recipe in options.recipes:
        ours, peer = partial(ottava.convert, recipe=recipe), partial(torchao_linear, recipe=recipe)
        contenders = {
            "ottava": contender(ours),
            "ottava compiled": contender(ours, compile=True),
            "ottava cached": contender(partial(ours, weights="cached")),
            options.dtype_name: contender(lambda layer: layer),
            "torchao": contender(peer),
            "torchao compiled": contender(peer, compile=True),
        }
        products = partial(layer_products, tokens, inputs, outputs, options)
        yield Case(recipe, contenders, cast_bytes, products)


def training_pass(layer: nn.Module, x: Tensor, grad_output: Tensor, compile: bool) -> Job:
    """Return a job that computes the output and both gradients, and accumulates nothing."""
    sources = (x, *layer.parameters())
    # One step gives delayed scaling a history, as it has in all of a run but the start.
    torch.autograd.grad(layer(x), sources, grad_output)
    ottava.sync_scales(layer)
    forward = compiled(layer) if compile else layer

    def job() -> object:
        return torch.autograd.grad(forward(x), sources, grad_output)

    def on_this_thread() -> object:
        # A model hands over to a GPU's backward thread once a step, not once a layer.
        with torch.autograd.set_multithreading_enabled(False):
            return job()

    return on_this_thread if x.is_cuda else job
