"""Host memory that a GPU reads and writes directly."""

import mmap

import torch

_PORTABLE_AND_MAPPED = 3


class _PinnedPages(mmap.mmap):
    """PyTorch's pinned allocator rounds up to a power of two, which would double most states."""

    address: int | None = None
    device: torch.device

    def __del__(self) -> None:
        if self.address is not None:
            torch.cuda.synchronize(self.device)  # a queued step may still use these pages
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_zeros(size: int, device: torch.device) -> torch.Tensor:
    """`size` bytes for kernels on `device`."""
    if size == 0:
        return torch.zeros(0, dtype=torch.uint8)
    # Forking, as data loaders do, would copy private pages, or part them from what the GPU sees.
    pages = _PinnedPages(-1, size, flags=mmap.MAP_SHARED)
    tensor = torch.frombuffer(pages, dtype=torch.uint8)
    with torch.cuda.device(device):
        result = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, _PORTABLE_AND_MAPPED)
    torch.cuda.check_error(int(result))
    pages.address, pages.device = tensor.data_ptr(), device
    return tensor
