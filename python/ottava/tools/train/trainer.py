"""A model with its optimizer: one training step, and the validation loss."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ottava
from ottava._torch.dtensor import local_part
from ottava.optim import AdamW
from ottava.tools.errors import UsageError
from ottava.tools.train.model import ByteModel
from ottava.tools.train.settings import NO_RECIPE, Settings

BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0


def build_model(settings: Settings, device: torch.device) -> nn.Module:
    """Make the model. Its first weights depend on the seed, not on the device or the recipe."""
    torch.manual_seed(settings.seed)
    model = ByteModel(settings.width, settings.layers, settings.heads)
    model.to(device, torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32)
    if settings.recipe != NO_RECIPE:
        ottava.convert(model, settings.recipe, exclude=["lm_head"], weights=settings.weights)
    return model


def optimizer_arguments(
    model: nn.Module, settings: Settings
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the parameter groups and the options of our AdamW."""
    parameters = list(model.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return groups, {
        "lr": settings.lr,
        "betas": BETAS,
        "states": settings.quant_states,
        "grads": settings.quant_grads,
        "max_grad_norm": MAX_GRAD_NORM,
    }


def build_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """Use torch's AdamW where all that it holds is fp32, so that a recipe is tested alone."""
    groups, options = optimizer_arguments(model, settings)
    exact_weights = settings.weights != "packed" and settings.dtype != "bfloat16"
    if exact_weights and settings.quant_states == "fp32" and settings.quant_grads is None:
        return torch.optim.AdamW(groups, settings.lr, BETAS, fused=True)
    return AdamW(groups, **options)


class Trainer:
    """Holds all the state of a run."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.model = self._build_model()
        self.optimizer = self._build_optimizer()
        self.steps_done = 0

    def step(self, windows: Tensor) -> float:
        """Take one step on the windows, a micro-batch at a time, and return their mean loss."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate(self.steps_done)
        total = torch.zeros((), device=self.device)
        for micro_batch in windows.split(self.settings.batch):
            loss = self.loss(micro_batch) * (len(micro_batch) / len(windows))
            loss.backward()
            total += loss.detach()
        if type(self.optimizer) is torch.optim.AdamW:  # Ours clips inside its step.
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps_done += 1
        return self._finite(total)

    @torch.no_grad()
    def evaluate(self, windows: Tensor) -> float:
        """Return the mean loss on the windows, in nats a token."""
        self.model.eval()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in windows.split(self.settings.batch):
            total += self.loss(batch) * len(batch)
        self.model.train()
        return self._finite(total / len(windows))

    @torch.no_grad()
    def check_sound(self, windows: Tensor) -> None:
        """Refuse weights that the last update ruined, which its loss, taken before, cannot show."""
        total = torch.zeros((), device=self.device)
        for parameter in map(local_part, self.model.parameters()):
            if parameter.numel():
                total += parameter.abs().amax().to(total) * 0  # NaN unless all are finite
        self._finite(total)
        self.evaluate(windows[: self.settings.batch])

    def _build_model(self) -> nn.Module:
        return build_model(self.settings, self.device)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.model, self.settings)

    def _logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens)
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        """Return the mean loss on one micro-batch."""
        tokens = windows.to(self.device).long()
        mixed = self.settings.dtype == "mixed"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            logits = self._logits(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def _finite(self, loss: Tensor) -> float:
        value = loss.item()
        if not math.isfinite(value):
            raise UsageError(f"the loss is {value} at step {self.steps_done}: try a lower --lr")
        return value
