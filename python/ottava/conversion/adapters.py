"""What `convert` knows of other libraries' modules. ottava.integrations fills these lists."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import nn

from ottava import _hooks
from ottava.nn.layer import Float8Layer
from ottava.nn.linear import Linear

# Called on each module of a model, a finder yields the modules to leave alone, with the reasons.
Finder = Callable[[nn.Module], Iterable[tuple[nn.Module, str]]]


@dataclass(frozen=True)
class Adapter:
    """How one kind of module becomes an FP8 layer.

    Attributes:
        matches: whether a class is of this kind.
        fp8_base: the FP8 layer that stands in for it.
        has_usual_forward: whether a class still computes what `fp8_base` does.
    """

    matches: Callable[[type[nn.Module]], bool]
    fp8_base: type[Float8Layer]
    has_usual_forward: Callable[[type[nn.Module]], bool]


def _uncalled_projection(module: nn.Module) -> Iterable[tuple[nn.Module, str]]:
    if type(module).forward is nn.MultiheadAttention.forward:
        yield module.get_submodule("out_proj"), "nn.MultiheadAttention never calls it"


adapters = [
    Adapter(
        lambda cls: issubclass(cls, nn.Linear), Linear, lambda cls: cls.forward is nn.Linear.forward
    )
]

# Each gives the names of a layer's weights if they are not just `weight`, and otherwise ().
weight_finders: list[Callable[[nn.Module], tuple[str, ...]]] = []

# Each says why a layer that is not in FP8 yet cannot be, if it cannot.
layer_obstacles: list[Callable[[nn.Module], str | None]] = []

uncalled_finders: list[Finder] = [_uncalled_projection]  # layers whose weights a parent multiplies
sensitive_finders: list[Finder] = []  # parts that stay in high precision unless `filter` asks


def adapter_for(cls: type[nn.Module]) -> Adapter | None:
    _hooks.call("integrations")
    return next((adapter for adapter in adapters if adapter.matches(cls)), None)


def stacked_weights(layer: nn.Module) -> tuple[str, ...]:
    """The names of the weights of a module of experts."""
    return next(filter(None, (find(layer) for find in weight_finders)), ())


def find_all(finders: Iterable[Finder], model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [found for module in model.modules() for find in finders for found in find(module)]
