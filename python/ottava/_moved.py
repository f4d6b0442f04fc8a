"""Pickles name a class by its module. These stand in for the modules that version 0.1.0 named."""

import sys
from importlib import import_module
from types import ModuleType

_HOMES = {
    "ottava.linear": "ottava.nn.linear",
    "ottava.delayed": "ottava.nn.delayed",
    "ottava.summary": "ottava.conversion.summaries",
    "ottava.distributed.styles": "ottava.distributed.tensor_parallel.styles",
    "ottava.train": "ottava.tools.train",
    "ottava.train.model": "ottava.tools.train.model",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # code that inspects every module must not import the home
            raise AttributeError(name)
        return getattr(import_module(_HOMES[self.__name__]), name)


sys.modules.update({name: _Moved(name) for name in _HOMES})
