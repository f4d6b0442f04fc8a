"""The private class in torch.distributed.checkpoint's metadata files."""

from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo

__all__ = ["StorageInfo"]
