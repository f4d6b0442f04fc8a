"""Loads the C++ library, whose operators are `ops.NAME`."""

from importlib.resources import files
from typing import Any

import torch

torch.ops.load_library(str(files("ottava") / "lib" / "libottava_torch.so"))

ops: Any = torch.ops.ottava

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
