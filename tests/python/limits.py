"""A stand-in for a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def files_up_to(size):
    """Makes a write past `size` bytes fail with an OSError."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
