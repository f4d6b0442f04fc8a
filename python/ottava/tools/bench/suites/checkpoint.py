"""Saving a model and its optimizer to memory, and loading them: layers x inputs x outputs.

The floor copies a checkpoint of 16-bit weights and 8-bit moments once, on the device.
"""

import io
from collections.abc import Iterator
from functools import partial

import torch

import ottava
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape
from ottava.tools.bench.suites import convert
from ottava.weights import MODES

shapes = convert.shapes


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    layers, inputs, outputs = shape.sizes

    def prepare(action: str, recipe: str, mode: str | None) -> Job:
        weights = [options.random(outputs, inputs, shape.layout) for _ in range(layers)]
        model = convert.model_around(weights)
        optimizer: torch.optim.Optimizer
        if mode is None:
            optimizer = torch.optim.AdamW(model.parameters())
        else:
            ottava.convert(model, recipe, weights=mode)
            optimizer = ottava.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = options.random(outputs, inputs)
        optimizer.step()
        optimizer.zero_grad()
        file = io.BytesIO()

        def save() -> None:
            file.seek(0)
            torch.save([model.state_dict(), optimizer.state_dict()], file)

        def load() -> None:
            file.seek(0)
            of_model, of_optimizer = torch.load(file, weights_only=True)
            model.load_state_dict(of_model)
            optimizer.load_state_dict(of_optimizer)

        save()
        return save if action == "save" else load

    for recipe in options.recipes:
        for action in ("save", "load"):
            contenders: dict[str, Contender] = {
                f"ottava {mode}": partial(prepare, action, recipe, mode) for mode in MODES
            }
            contenders[options.dtype_name] = partial(prepare, action, recipe, None)
            yield Case(f"{recipe}, {action}", contenders, 2 * 4 * layers * inputs * outputs)
