"""Everything that decides the course of a training run."""

from dataclasses import dataclass, replace

import torch

from ottava.recipe import DEFAULT_RECIPE
from ottava.tools.errors import UsageError
from ottava.tools.train.text import usable_memory

NO_RECIPE = "none"
DTYPES = ("mixed", "float32", "bfloat16")
BYTE_MODEL_SHAPE = ("width", "layers", "heads")  # settings that a pretrained model has no use for


@dataclass(frozen=True)
class Settings:
    """Each field is the flag of the same name.

    Checkpoints store these, so a new field needs a default that means what older runs did.
    """

    recipe: str = DEFAULT_RECIPE
    weights: str = "plain"
    quant_states: str = "fp32"
    quant_grads: str | None = None
    dtype: str = "mixed"
    width: int = 128
    layers: int = 2
    heads: int = 2
    context: int = 64
    batch: int = 16
    accumulate: int = 1
    steps: int = 2000
    lr: float = 3e-3
    seed: int = 0
    model: str | None = None
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UsageError(
                f"--width {self.width} must be a multiple of twice --heads {self.heads}"
            )
        if self.recipe == NO_RECIPE and self.weights != "plain":
            raise UsageError(f"--weights {self.weights} needs a recipe other than {NO_RECIPE}")

    def twin(self) -> "Settings":
        """Return the same run with no FP8, fp32 weights and fp32 AdamW."""
        return replace(
            self,
            recipe=NO_RECIPE,
            weights="plain",
            quant_states="fp32",
            quant_grads=None,
            dtype="mixed" if self.dtype == "bfloat16" else self.dtype,
        )

    def learning_rate(self, step: int) -> float:
        """Return the rate of a step, counted from 0: up for a tenth of the run, then down to 0."""
        warm_up = max(1, self.steps // 10)
        rise = (step + 1) / warm_up
        fall = (self.steps - step) / (self.steps - warm_up + 1)
        return self.lr * min(rise, fall)


def fastest_dtype(device: torch.device) -> str:
    """Return "mixed" where the device multiplies bf16 in hardware, and "float32" elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "mixed" if native else "float32"


def check_fits(settings: Settings, device: torch.device) -> None:
    """Refuse sizes that cannot fit even at four bytes a weight and one byte an activation."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = usable_memory()
    tokens = settings.batch * settings.context
    weights = 13 * settings.width**2 * settings.layers
    activations = 13 * settings.width * settings.layers * tokens
    needed = 4 * weights + activations + tokens * settings.accumulate
    if needed > memory:
        raise UsageError(
            f"these sizes need over {needed / 2**30:,.0f} GiB of memory, and {device} has "
            f"{memory / 2**30:,.0f}: lower --width, --layers, --batch or --context"
        )
