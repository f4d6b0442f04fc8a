"""An operator that writes to weights runs on their exact values, and their stores then commit."""

from torch import Tensor

from ottava._torch.dispatch import (
    Arguments,
    Keywords,
    OpOverload,
    aten,
    awaited,
    foreach,
    is_separable,
    tree_map_only,
)
from ottava.weights.packed import Packed
from ottava.weights.store import Store
from ottava.weights.view import WeightView

_COPIES = {aten.copy_, foreach("copy_"), aten.fill_, aten.zero_}


def write(func: OpOverload, args: Arguments, kwargs: Keywords, written: list[Tensor]) -> object:
    """Runs an operator that changes `written`, some of which are weights."""
    weights = [tensor for tensor in written if isinstance(tensor, WeightView)]
    packed = [weight for weight in weights if weight.store.mode == Packed.mode]
    if func is aten.copy_.default and len(packed) == 1 and _copy_packed(*args[:2]):
        return args[0]
    if packed and is_separable(func) and len(args[0]) > 1:  # unpack one weight at a time
        for i in range(len(args[0])):
            func(*(arg[i : i + 1] if isinstance(arg, list) else arg for arg in args), **kwargs)
        return None

    # Most operators want one dtype, so a packed weight's fp32 values draw its peers up with them.
    # Only a broadcast sends those values: other collectives may meet ordinary tensors.
    collective = func.namespace == "c10d"
    exact = not collective or func.name() == "c10d::broadcast_"
    narrow = {weight.dtype for weight in packed if weight.dtype.itemsize < 4}
    written_ids = set(map(id, written))
    stores = dict.fromkeys(weight.store for weight in weights)
    opened: dict[Store, Tensor] = {}
    for store_type in dict.fromkeys(type(store) for store in stores):
        alike = [store for store in stores if type(store) is store_type]
        opened.update(zip(alike, store_type.open(alike), strict=True))
    originals: dict[int, Tensor] = {}
    converted: list[tuple[Tensor, Tensor]] = []

    def prepare(tensor: Tensor) -> Tensor:
        values = tensor
        if isinstance(tensor, WeightView):
            if tensor.store not in opened:
                opened[tensor.store] = tensor.store.exact()
            values = tensor.within(opened[tensor.store])
        argument = values
        if tensor.dtype in narrow:
            argument = values.float() if exact else values.to(tensor.dtype)
        if argument is not values and id(tensor) in written_ids:
            converted.append((values, argument))
        originals[id(argument)] = tensor
        return argument

    args, kwargs = tree_map_only(Tensor if narrow else WeightView, prepare, (args, kwargs))
    result = func(*args, **kwargs)
    if collective and packed:
        result = awaited(result)
    for values, argument in converted:
        values.copy_(argument)
    for store in stores:
        store.commit(opened[store], not collective and func.overloadpacket not in _COPIES)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _copy_packed(target: WeightView, source: object) -> bool:
    """Copies bytes between weights with one spec, which is also how a compiled write ends."""
    if not (isinstance(source, WeightView) and source.is_whole and target.is_whole):
        return False
    to, other = target.store, source.store
    if not (isinstance(to, Packed) and isinstance(other, Packed) and to.spec == other.spec):
        return False
    to.assign(other)
    return True
