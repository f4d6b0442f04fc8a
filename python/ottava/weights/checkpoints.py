"""State dicts hold ordinary tensors, and loading one keeps each weight's mode."""

from typing import Any

from torch import Tensor, nn

from ottava.weights.tensor import Float8Weight


def guard_state_dicts(module: nn.Module) -> None:
    """For a module that owns a held weight, if only as a tied embedding does."""
    if _after_save not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_after_save)
        module.register_load_state_dict_pre_hook(_before_load)


def _after_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if value is not None and value is not parameter:  # keep_vars asks for the Parameter
            state[prefix + name] = _ordinary(value)


def _ordinary(value: Any) -> Tensor:
    if isinstance(value, Float8Weight):
        return value.export()
    if isinstance(getattr(value, "_local_tensor", None), Float8Weight):
        return type(value).from_local(  # type: ignore[no-any-return]
            value._local_tensor.export(),
            value.device_mesh,
            value.placements,
            shape=value.shape,
            stride=value.stride(),
        )
    return value  # type: ignore[no-any-return]


def _before_load(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module._parameters.items():
        value = state.get(prefix + name)
        if isinstance(weight, Float8Weight) and isinstance(value, Tensor):
            state[prefix + name] = weight.holding(value)
