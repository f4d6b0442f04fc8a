"""Flags that choose ottava's options, for our commands and for users' own scripts."""

import argparse
from collections.abc import Sequence

from ottava.optim import STATES
from ottava.recipe import DEFAULT_RECIPE, RECIPES
from ottava.weights import MODES


def add_arguments(
    parser: argparse.ArgumentParser, *, recipes: Sequence[str] = RECIPES
) -> argparse.ArgumentParser:
    """Add `--recipe`, `--weights`, `--quant-states` and `--quant-grads`, and return the parser.

    The parsed values go straight to `convert(model, args.recipe, weights=args.weights)` and
    `AdamW(..., states=args.quant_states, grads=args.quant_grads)`. `recipes` holds the names that
    `--recipe` accepts.
    """
    group = parser.add_argument_group("low precision")
    group.add_argument(
        "--recipe",
        type=str.lower,
        choices=recipes,
        default=DEFAULT_RECIPE,
        help="how linear layers cast to FP8 (default: %(default)s)",
    )
    group.add_argument(
        "--weights",
        type=str.lower,
        choices=MODES,
        default="plain",
        help="how linear layers hold their weights (default: %(default)s)",
    )
    group.add_argument(
        "--quant-states",
        type=str.lower,
        choices=STATES,
        default="fp32",
        help="the format of AdamW's moments (default: %(default)s)",
    )
    group.add_argument(
        "--quant-grads",
        action="store_const",
        const="fp16",
        help="accumulate gradients as scaled fp16",
    )
    return parser
