"""Private members of tensors and Parameters, and private functions over lists of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
unscale_ = torch._amp_foreach_non_finite_check_and_unscale_

_OWN_REFERENCES = 2  # an unshared storage has its tensor's and its own Python object's


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """A counter that rises with each write that autograd sees."""
    return tensor._version


def shares_memory(tensor: Tensor) -> bool:
    """Whether another tensor, or another process, can write to this one's memory."""
    storage = tensor.untyped_storage()
    references = torch._C._storage_Use_Count(storage._cdata)
    return references > _OWN_REFERENCES or (storage.is_shared() and tensor.is_cpu)


def with_same_rows(jagged: Any, values: Tensor) -> Tensor:
    """A jagged tensor with other values, whose rows are split as this one's are."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged_dim=jagged_axis(jagged),
        min_seqlen=jagged._maybe_min_seqlen,
        max_seqlen=jagged._maybe_max_seqlen,
    )


def jagged_axis(jagged: Any) -> int:
    return jagged._ragged_idx  # type: ignore[no-any-return]


def gradient_hooks(parameter: Tensor) -> dict[int, object]:
    """The live table of `register_post_accumulate_grad_hook`."""
    return parameter._post_accumulate_grad_hooks or {}


def revive_hooks(parameter: Tensor) -> None:
    """Attaches a parameter's hooks again, since they fall silent when its contents are swapped."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(parameter, name):
            setattr(parameter, name, hooks)


def gradient_node(parameter: Any) -> torch.autograd.graph.Node | None:
    """The autograd node by which a live graph reaches the parameter, or None if none can."""
    torch.clear_autocast_cache()  # whose references would count as a graph's
    in_graph = parameter._use_count() > 1 and parameter.requires_grad
    return torch.autograd.graph.get_gradient_edge(parameter).node if in_graph else None


def swap_contents(parameter: Any, other: nn.Parameter, attributes: Mapping[str, object]) -> None:
    """Gives a Parameter the type and contents of `other`, and keeps its hooks and `attributes`.

    torch.utils.swap_tensors would refuse a Parameter that compiled code refers to weakly.
    """
    kept = {key: value for key, value in attributes.items() if key != "_is_param"}
    torch.clear_autocast_cache()  # its weak references would forbid the swap
    torch._C._swap_tensor_impl(parameter, other)  # first, as the one step that can fail
    parameter.__class__, other.__class__ = type(other), type(parameter)
    parameter.__dict__, other.__dict__ = kept | vars(other), vars(parameter)
    revive_hooks(parameter)
