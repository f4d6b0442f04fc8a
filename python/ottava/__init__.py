"""FP8 training for PyTorch."""

from ottava import _fakes, distributed, experts, fused, optim  # noqa: F401 (_fakes only registers)
from ottava.checking import CheckError, check
from ottava.cli.flags import add_arguments
from ottava.conversion import convert
from ottava.delayed import sync_scales
from ottava.linear import Linear
from ottava.recipe import RECIPES, Cast, Recipe
from ottava.summary import summary
from ottava.tensor import Float8Tensor, matmul, quantize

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
