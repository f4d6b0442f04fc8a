"""A step of AdamW with clipping, over tensors x elements, for each way of storing the moments."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from ottava.optim import STATES, AdamW
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, Unavailable

MAX_NORM = 1.0

Parameters = list[nn.Parameter]


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((3, 1000))]
    gpu = [Shape((60, 4096 * 4096))] if options.device.type == "cuda" else []
    return [*gpu, Shape((8, 2048 * 2048)), Shape((2000, 1024))]


def torchao_optimizer(parameters: Parameters) -> Optimizer:
    from torchao.optim import AdamWFp8

    optimizer: Optimizer = AdamWFp8(parameters)
    return optimizer


def bitsandbytes_optimizer(parameters: Parameters) -> Optimizer:
    from bitsandbytes.optim import AdamW8bit

    optimizer: Optimizer = AdamW8bit(parameters)
    return optimizer


def flash_optimizer(parameters: Parameters) -> Optimizer:
    from flashoptim import FlashAdamW

    optimizer: Optimizer = FlashAdamW(parameters, fused=parameters[0].is_cuda)
    return optimizer


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    tensors, elements = shape.sizes

    def contender(
        make: Callable[[Parameters], Optimizer], dtype: torch.dtype = options.dtype
    ) -> Contender:
        def prepare() -> Job:
            if options.quick and make in PEERS.values():
                raise Unavailable("it takes too long to start for a quick run")
            parameters = []
            for _ in range(tensors):
                parameters.append(nn.Parameter(options.random(1, elements).to(dtype)))
                parameters[-1].grad = options.random(1, elements).to(dtype)
            return clipped_step(make(parameters), parameters)

        return prepare

    for states in STATES:
        ours = partial(AdamW, states=states, max_grad_norm=MAX_NORM)
        contenders = {
            "ottava": contender(ours),
            "ottava fp32": contender(ours, torch.float32),
            "torch fp32": contender(partial(torch.optim.AdamW, fused=True), torch.float32),
        }
        if states == "fp8":
            contenders |= {name: contender(make) for name, make in PEERS.items()}
        # Gradients are read twice. Parameters and moments are read and written.
        bytes_each = 4 * options.dtype.itemsize + 2 * (8 if states == "fp32" else 2.0625)
        yield Case(states, contenders, int(tensors * elements * bytes_each))


PEERS = {
    "torchao": torchao_optimizer,
    "bitsandbytes": bitsandbytes_optimizer,
    "flashoptim": flash_optimizer,
}


def clipped_step(optimizer: Optimizer, parameters: Parameters) -> Job:
    if isinstance(optimizer, AdamW):
        return optimizer.step

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()

    return step
