"""A finished run, with the memory that it takes and what its layers lose to FP8."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ottava._torch.dispatch import tree_leaves
from ottava.checking import CheckError, Report, check
from ottava.optim import ScaledGradient
from ottava.tools.train.data import Corpus
from ottava.tools.train.loop import Result
from ottava.tools.train.settings import NO_RECIPE
from ottava.tools.train.trainer import Trainer


@dataclass(frozen=True)
class Outcome:
    """`memory` is in bytes, by kind. A run without FP8 layers has no report.

    A `fault` is what stopped the check, and then the report is partial.
    """

    result: Result
    memory: dict[str, int]
    report: Report | None
    fault: str | None = None


def examine(trainer: Trainer, corpus: Corpus, result: Result) -> Outcome:
    """Measure the next micro-batch, without taking a step."""
    micro_batch = corpus.batch(trainer.steps_done, trainer.settings.batch)
    memory = footprint(trainer, micro_batch)
    if trainer.settings.recipe == NO_RECIPE:
        return Outcome(result, memory, None)
    checked, fault = check(trainer.model, "bf16"), None
    try:
        with checked:
            trainer.loss(micro_batch).backward()
    except CheckError as error:  # A run that went wrong needs its page most.
        fault = f"The check failed at {error}"
        print(fault, file=sys.stderr)
    trainer.optimizer.zero_grad()
    return Outcome(result, memory, checked.report(), fault)


def storages(values: Iterable[Any]) -> dict[int, int]:
    """Return the bytes at each address behind the tensors, looking inside wrapper subclasses."""
    found: dict[int, int] = {}
    for value in values:
        if hasattr(value, "__tensor_flatten__"):
            found |= storages(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, ScaledGradient):
            found |= storages([value.whole, value.scale])
        elif isinstance(value, Tensor):
            found[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
    return found


def footprint(trainer: Trainer, micro_batch: Tensor) -> dict[str, int]:
    """Return the bytes of each kind in one forward and backward pass."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.loss(micro_batch).backward()
    parameters = list(trainer.model.parameters())
    weights = storages(parameters)
    kinds = {
        "weights": weights,
        "gradients": storages(parameter.grad for parameter in parameters),
        "optimizer states": storages(tree_leaves(list(trainer.optimizer.state.values()))),
        "saved activations": {
            at: size for at, size in storages(saved).items() if at not in weights
        },
    }
    saved.clear()
    trainer.optimizer.zero_grad()
    return {kind: sum(held.values()) for kind, held in kinds.items()}
