"""Gated experts' forward and backward passes, tokens x hidden x intermediate x experts x top-k."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import ottava
from ottava.experts import Experts
from ottava.experts.routing import Routing
from ottava.tools.bench.case import Case, Job, Options, Shape, Unavailable, compiled
from ottava.tools.bench.floor import layer_products
from ottava.tools.bench.peers import NO_COUNTERPART

MIXTRAL_8X7B = (8192, 4096, 14336, 8, 2)
QWEN3_30B_A3B = (8192, 2048, 768, 128, 8)

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((64, 64, 64, 4, 2))]
    if options.device.type == "cuda":
        return [Shape(MIXTRAL_8X7B), Shape(QWEN3_30B_A3B)]
    return [Shape((1024, 512, 1024, 8, 2)), Shape((1024, 512, 128, 64, 8))]


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    tokens, hidden, intermediate, experts, top_k = shape.sizes
    top_k = min(top_k, experts)
    x = options.random(tokens, hidden, shape.layout).requires_grad_()
    grad_output = options.random(tokens, hidden)
    popularity = options.random(1, experts) / 2  # routers are never quite even
    weights, choices = (options.random(tokens, experts) + popularity).softmax(1).topk(top_k)

    def prepare(recipe: str, run: Callable[[Experts], Forward], compile: bool = False) -> Job:
        how = {"device": options.device, "dtype": options.dtype, "recipe": recipe}
        layer = Experts(experts, hidden, intermediate, **how)  # type: ignore[arg-type]
        forward = compiled(run(layer)) if compile else run(layer)
        sources = (x, *layer.parameters())

        def job() -> object:
            return torch.autograd.grad(forward(x, choices, weights), sources, grad_output)

        job()
        ottava.sync_scales(layer)  # delayed scaling has a history in all of a run but the start
        return job

    rows = tokens * top_k
    elements = rows * (2 * hidden + 3 * intermediate) + 3 * experts * hidden * intermediate
    for recipe in options.recipes:
        contenders = {
            "ottava": partial(prepare, recipe, lambda layer: layer),
            "ottava compiled": partial(prepare, recipe, lambda layer: layer, compile=True),
            options.dtype_name: partial(prepare, recipe, high_precision),
            "torchao": partial(prepare, recipe, torchao_experts),
        }
        products = partial(layer_products, rows, hidden, 3 * intermediate, options)
        yield Case(recipe, contenders, elements * (x.element_size() + 2), products)


def on_grouped_product(layer: Experts, product: Callable[..., Tensor], alignment: int) -> Forward:
    """Return the layer's own routing and activation around another grouped product."""

    def forward(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        routing = Routing(choices, len(layer.down_proj), True, alignment)
        offsets = routing.groups.offsets
        gate, up = product(routing.dispatch(x), layer.gate_up_proj.mT, offs=offsets).chunk(2, 1)
        rows = product(F.silu(gate) * up, layer.down_proj.mT, offs=offsets)
        return routing.combine(rows, weights)

    return forward


def high_precision(layer: Experts) -> Forward:
    """Return what transformers runs: PyTorch's grouped product."""
    return on_grouped_product(layer, F.grouped_mm, 16 if layer.down_proj.is_cuda else 1)


def torchao_experts(layer: Experts) -> Forward:
    """Return torchao's grouped product, which has no form for the CPU."""
    from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm as product

    if str(layer.recipe) != "rowwise":
        raise Unavailable(NO_COUNTERPART)
    if not layer.down_proj.is_cuda:
        raise Unavailable("torchao's grouped product needs a GPU")
    return on_grouped_product(layer, product, 16)
