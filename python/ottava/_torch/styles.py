"""torch's parallel styles, with public methods in place of the private ones to override."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel


class ColwiseStyle(parallel.ColwiseParallel):
    @staticmethod
    def gathers_own_input(module: nn.Module) -> bool:
        raise NotImplementedError

    @classmethod
    def _prepare_input_fn(
        cls, layouts: Any, desired: Any, module: nn.Module, inputs: Any, mesh: DeviceMesh
    ) -> Any:
        desired = layouts if cls.gathers_own_input(module) else desired
        return parallel.ColwiseParallel._prepare_input_fn(layouts, desired, module, inputs, mesh)


class RowwiseStyle(parallel.RowwiseParallel):
    def before_split(self, module: nn.Module) -> None:
        raise NotImplementedError

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.before_split(module)
        return super()._apply(module, device_mesh)
