"""A micro-batch of a layer, and an AdamW step, tokens x inputs x outputs, in each weights mode."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import ottava
from ottava.tools.bench.case import Case, Job, Options, Shape
from ottava.tools.bench.floor import layer_products
from ottava.tools.bench.suites.layer import training_pass
from ottava.weights import MODES


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((16, 128, 128))]
    return [*map(Shape, [(64, 4096, 4096), (1, 4096, 4096), (16384, 1024, 1024), (63, 1001, 501)])]


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    tokens, inputs, outputs = shape.sizes
    x = options.random(tokens, inputs, shape.layout).requires_grad_()
    grad_output = options.random(tokens, outputs)

    def layer(recipe: str, mode: str | None) -> nn.Linear:
        plain = nn.Linear(inputs, outputs, False, options.device, options.dtype)
        return plain if mode is None else ottava.convert(plain, recipe, weights=mode)

    def micro_batch(recipe: str, mode: str | None, compile: bool = False) -> Job:
        return training_pass(layer(recipe, mode), x, grad_output, compile)

    def step(recipe: str, mode: str | None, compile: bool = False) -> Job:
        """With the next pass, which makes whatever casts the step has left to do."""
        stepped = layer(recipe, mode)
        stepped.weight.grad = options.random(outputs, inputs)
        adamw = partial(torch.optim.AdamW, fused=True) if mode is None else ottava.optim.AdamW
        optimizer = adamw(stepped.parameters())
        next_pass = training_pass(stepped, x, grad_output, compile)
        return lambda: (optimizer.step(), next_pass())

    products = partial(layer_products, tokens, inputs, outputs, options)
    cast_bytes = tokens * (inputs + outputs) * (x.element_size() + 2)
    # The gradient and its norm; the weight and two moments, read and written.
    step_bytes = inputs * outputs * (4 * x.element_size() + 4)
    rows = ("micro-batch", micro_batch, 0), ("with a step", step, step_bytes)
    for recipe in options.recipes:
        for name, job, moved in rows:
            contenders = {f"ottava {mode}": partial(job, recipe, mode) for mode in MODES}
            contenders["ottava packed compiled"] = partial(job, recipe, "packed", compile=True)
            contenders[options.dtype_name] = partial(job, recipe, None)
            yield Case(f"{recipe}, {name}", contenders, cast_bytes + moved, products)
