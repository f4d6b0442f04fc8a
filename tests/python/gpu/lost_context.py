"""A pytest plugin for xdist's workers, as `-p gpu.lost_context`.

After a kernel's illegal access, every CUDA call of its process fails. Such a worker exits, so that
xdist gives the other tests to a new one and a single fault hides no others.
"""

import os

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    import torch  # Not at the top, where xdist's controller would wait for it too.

    if hasattr(item.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
