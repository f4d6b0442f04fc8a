"""Parsers for the values of flags. Each refuses a bad value with the reason."""

import math
from argparse import ArgumentParser, ArgumentTypeError

import torch


def count(text: str) -> int:
    """Parse a whole number that is at least 1."""
    if not text.isdecimal() or not 1 <= int(text) < 2**63:
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def seed(text: str) -> int:
    """Parse a seed. PyTorch's CPU generator ignores all but 32 bits of one."""
    if not text.isdecimal() or int(text) >= 2**32:
        raise ArgumentTypeError(f"expected a whole number from 0 to {2**32 - 1}, not {text!r}")
    return int(text)


def rate(text: str) -> float:
    """Parse a finite number above 0."""
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"expected a finite number above 0, not {text!r}")
    return float(text)


def device(text: str) -> torch.device:
    """Parse the name of a device that this machine has."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if text not in present:
        raise ArgumentTypeError(f"no device {text!r} here; choose from {', '.join(present)}")
    return torch.device(text)


def add_device(parser: ArgumentParser) -> None:
    """Add `--device`, which defaults to the GPU if there is one."""
    parser.add_argument(
        "--device",
        type=device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="cpu, cuda or cuda:N (default here: %(default)s)",
    )
