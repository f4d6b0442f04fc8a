"""PEFT's adapters are tiny, so they stay in high precision."""

from collections.abc import Iterator

from torch import nn

from ottava.conversion import adapters


def register() -> None:
    adapters.sensitive_finders.append(_adapters_in)


def _adapters_in(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    names = getattr(type(module), "adapter_layer_names", ())
    return ((part, "adapter") for name, part in module.named_children() if name in names)
