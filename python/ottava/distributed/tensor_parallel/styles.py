"""The styles that `parallelize_module` takes."""

from torch import nn

from ottava._torch.styles import ColwiseStyle, RowwiseStyle
from ottava.nn.linear import Linear


class ColwiseParallel(ColwiseStyle):
    """Splits a layer by output features; takes the arguments of PyTorch's style of this name.

    With `input_layouts=Shard(d)` on an axis of tokens, an FP8 layer gathers its input in FP8
    while it multiplies. Other modules are treated as PyTorch's style treats them.
    """

    @staticmethod
    def gathers_own_input(module: nn.Module) -> bool:
        return isinstance(module, Linear)


class RowwiseParallel(RowwiseStyle):
    """Splits a layer by input features; takes the arguments of PyTorch's style of this name.

    With `output_layouts=Shard(d)` on an axis of tokens, an FP8 layer scatters its output while it
    multiplies, and gathers the gradient in FP8. Other modules are treated as PyTorch's style
    treats them.
    """

    def before_split(self, module: nn.Module) -> None:
        vars(module)["_output_placement"] = self.output_layouts[0]
