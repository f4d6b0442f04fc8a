import ctypes
import os
import subprocess
from pathlib import Path

import pytest

import ottava

FAULTS = (
    "none",
    "wrong scale",
    "flipped code",
    "wrong product",
    "NaN product",
    "high amax",
    "low amax",
    "infinite product",
    "zero product",
    "zero cast",
)


@pytest.fixture(scope="session")
def fault_library(tmp_path_factory):
    here = Path(__file__).parent
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    core = Path(ottava.__file__).parent / "lib" / "libottava.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-I", here.parents[2] / "include"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, here / "faults.cpp", core, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def plant(fault_library):
    """plant(fault, after=n) makes a CPU kernel go wrong once, after n sound calls."""
    yield lambda fault, after=0: fault_library.plant(FAULTS.index(fault), after)
    fault_library.plant(0, 0)
