"""What a state dict holds for a packed weight: an fp32 view of it, unpacked when it is read."""

import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, UntypedStorage

from ottava._torch.subclass import Geometry
from ottava.weights.store import Store
from ottava.weights.tensor import Float8Weight


class _HostCopy:
    """Host memory for the values of one store, which all its StateValues share.

    Savers compare the addresses of all tensors before they write any. Pages that nothing has
    touched cost nothing, so the memory has an address long before it has the values.
    """

    def __init__(self, store: Store) -> None:
        self.nbytes = store.spec.numel * torch.float32.itemsize
        self.kept: UntypedStorage | None = None
        self.is_filled = False
        self._memory: Callable[[], UntypedStorage | None] = lambda: None

    def memory(self) -> UntypedStorage:
        """The host memory, which stays the same for as long as anything uses it."""
        memory = self._memory()
        if memory is None:
            memory = UntypedStorage(self.nbytes, device="cpu")
            self._memory = weakref.ref(memory)
        return memory

    def address(self) -> int:
        self.kept = self.memory()
        return self.kept.data_ptr()


_host_copies: weakref.WeakValueDictionary[int, _HostCopy] = weakref.WeakValueDictionary()


class StateValues(Float8Weight):
    """Like an ordinary tensor in a state dict, it follows its weight, and a write reaches that.

    A saver that asks for its memory gets a copy on the host, which lasts until it drops the tensor.
    """

    keeps_mode = False
    host: _HostCopy

    def __new__(
        cls, store: Store, dtype: torch.dtype, view: Geometry | None = None, inference: bool = False
    ) -> "StateValues":
        self = super().__new__(cls, store, dtype, view, inference)
        self.host = _host_copies.setdefault(id(store), _HostCopy(store))
        return self

    def on_host(self) -> Tensor:
        """An ordinary tensor with the values as they are now."""
        if self.is_meta:
            return self.read()
        with torch.inference_mode(False):
            values = torch.empty(0, dtype=torch.float32, device="cpu")
            return values.set_(
                self.host.memory(), self.storage_offset(), self.shape, self.stride()
            ).copy_(self.read())

    def data_ptr(self) -> int:  # type: ignore[override]
        self.host.address()
        self.host.is_filled |= self.is_whole
        return self.on_host().data_ptr()

    def untyped_storage(self) -> Any:
        return self.host.kept if self.host.is_filled else _UnreadStorage(self, 1)

    def storage(self) -> Any:
        return _UnreadStorage(self, self.element_size())

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.read().__dlpack__(*args, **kwargs)

    @property
    def __tensor_flatten__(self) -> Any:
        raise AttributeError  # or a saver would size its shards by the packed bytes

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self.store) not in memo:
            memo[id(self.store)] = self.store.export()
        return self.within(memo[id(self.store)]).detach()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if isinstance(self, torch.nn.Parameter):  # of a model that was loaded with assign=True
            return torch.nn.Parameter(self.on_host(), self.requires_grad).__reduce_ex__(protocol)
        return (self.on_host() if self.is_whole else self.read().clone()).__reduce_ex__(protocol)


class _UnreadStorage:
    """Tells savers a storage's identity and size, without the values that a real one must hold."""

    def __init__(self, values: StateValues, element_size: int) -> None:
        self.device, self._host, self._element_size = values.device, values.host, element_size

    def data_ptr(self) -> int:
        return 0 if self.device.type == "meta" else self._host.address()

    def nbytes(self) -> int:
        return self._host.nbytes

    def size(self) -> int:
        return self._host.nbytes // self._element_size
