"""Gradients arriving and an AdamW step, over tensors x elements, with each optimizer option."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ottava.optim import AdamW
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape
from ottava.tools.bench.suites import optimizer

# A row's name, its options, and its backward passes in a step.
ROWS: list[tuple[str, dict[str, Any], int]] = [
    ("default", {}, 1),
    ("amsgrad", {"amsgrad": True}, 1),
    ("step in backward", {"step_in_backward": True}, 1),
    ("4 passes", {}, 4),
    ("4 passes, fp16 grads", {"grads": "fp16"}, 4),
    ("offload", {"offload": True}, 1),
]

shapes = optimizer.shapes


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    tensors, elements = shape.sizes

    def prepare(make: Callable[..., torch.optim.Optimizer], passes: int) -> Job:
        parameters = [nn.Parameter(options.random(1, elements)) for _ in range(tensors)]
        gradients = [options.random(1, elements) for _ in range(tensors)]
        stepper = make(parameters)

        def job() -> None:
            for _ in range(passes):
                torch.autograd.backward(parameters, gradients)
            stepper.step()
            stepper.zero_grad()

        return job

    for name, chosen, passes in ROWS:
        if "offload" in chosen and options.device.type != "cuda":
            continue
        amsgrad = "amsgrad" in chosen
        peer = partial(torch.optim.AdamW, amsgrad=amsgrad, fused=True)
        contenders: dict[str, Contender] = {
            "ottava": partial(prepare, partial(AdamW, **chosen), passes),
            f"torch {options.dtype_name}": partial(prepare, peer, passes),
        }
        # The first pass copies its gradient and the others add theirs; the step is as elsewhere.
        bytes_each = (3 * passes - 1 + 4) * options.dtype.itemsize + 2 * (2 + amsgrad)
        yield Case(name, contenders, tensors * elements * bytes_each)
