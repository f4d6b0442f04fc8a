"""FP8 training for PyTorch."""

from typing import TYPE_CHECKING

from ottava import _hooks, _moved  # noqa: F401 (_moved only registers)
from ottava.nn.delayed import sync_scales
from ottava.nn.linear import Linear
from ottava.recipe import RECIPES, Cast, Recipe
from ottava.tensor import Float8Tensor, matmul, quantize

if TYPE_CHECKING:
    from ottava import distributed, experts, fused, optim
    from ottava.checking import CheckError, check
    from ottava.conversion import convert, summary
    from ottava.tools.cli.flags import add_arguments
else:
    __getattr__, __dir__ = _hooks.lazy_names(
        __name__,
        {name: name for name in ("checking", "distributed", "experts", "fused", "optim")}
        | dict.fromkeys(("CheckError", "check"), "checking")
        | dict.fromkeys(("convert", "summary"), "conversion")
        | {"add_arguments": "tools.cli.flags"},
    )

_hooks.providers.update(
    grouped_linear="ottava.experts.functional:grouped_linear_operator",
    integrations="ottava.integrations:register",
    new_ranks="ottava.distributed.optim.ranks:Ranks",
    parallel_linear="ottava.distributed.tensor_parallel.linear:forward",
    post_all_gather="ottava.distributed.fsdp.gathering:post_all_gather",
    pre_all_gather="ottava.distributed.fsdp.gathering:pre_all_gather",
    shard_usage="ottava.distributed.fsdp.gathering:shard_usage",
)
_hooks.adapters.update(
    {
        "torch.distributed.checkpoint.state_dict": "ottava.distributed.checkpoint.broadcast:adapt",
        "torch.distributed.tensor.parallel": "ottava.distributed.tensor_parallel.splitting:adapt",
        "transformers.modeling_utils": "ottava.integrations.transformers.saving:adapt",
    }
)

__version__ = "0.1.0"

__all__ = [
    "RECIPES",
    "Cast",
    "CheckError",
    "Float8Tensor",
    "Linear",
    "Recipe",
    "add_arguments",
    "check",
    "convert",
    "distributed",
    "experts",
    "fused",
    "matmul",
    "optim",
    "quantize",
    "summary",
    "sync_scales",
]
