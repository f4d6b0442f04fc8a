"""`convert` of a new model in each weights mode: layers x inputs x outputs.

A model converts only once, so every column and the floor include making its modules.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor, nn

import ottava
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape
from ottava.tools.bench.peers import torchao_model
from ottava.weights import MODES


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((2, 64, 64))]
    return [Shape((4, 4096, 4096)), Shape((1000, 64, 64)), Shape((16, 1001, 501))]


def model_around(weights: Sequence[Tensor]) -> nn.Module:
    """Return linear layers whose parameters share these tensors' memory."""
    model = nn.Sequential()
    for weight in weights:
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight)
        model.append(layer)
    return model


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    layers, inputs, outputs = shape.sizes
    weights = [options.random(outputs, inputs, shape.layout) for _ in range(layers)]

    def converting(convert: Callable[[nn.Module], object]) -> Job:
        return lambda: convert(model_around(weights))

    for recipe in options.recipes:
        for mode in MODES:
            contenders: dict[str, Contender] = {
                "ottava": partial(converting, partial(ottava.convert, recipe=recipe, weights=mode)),
                "torchao": partial(converting, partial(torchao_model, recipe=recipe)),
            }
            # Only packing touches the values.
            moved = layers * inputs * outputs * (options.dtype.itemsize + 2) * (mode == "packed")
            yield Case(f"{recipe}, {mode}", contenders, moved, partial(converting, id))
