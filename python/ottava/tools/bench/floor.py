"""The bare products of a layer: the least time that its arithmetic can take."""

from functools import partial

import torch

from ottava.tools.bench.case import Job, Options


def bare_product(rows: int, depth: int, columns: int, options: Options) -> Job:
    """Return a job for [rows, depth] @ [depth, columns], in FP8 where the device has it."""
    device = options.device
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        a, b = options.random(rows, depth), options.random(columns, depth)
        return partial(torch.mm, a, b.t(), out=a.new_empty(rows, columns))
    depth, columns = depth + -depth % 16, columns + -columns % 16
    a, b = (options.random(outer, depth).to(torch.float8_e4m3fn) for outer in (rows, columns))
    one = torch.ones((), device=device)
    return partial(
        torch._scaled_mm, a, b.t(), one, one, out_dtype=options.dtype, use_fast_accum=True
    )


def layer_products(tokens: int, inputs: int, outputs: int, options: Options) -> Job:
    """Return a job for the three products of a layer's forward and backward passes."""
    products = [
        bare_product(tokens, inputs, outputs, options),
        bare_product(tokens, outputs, inputs, options),
        bare_product(outputs, tokens, inputs, options),
    ]
    return lambda: [product() for product in products]
