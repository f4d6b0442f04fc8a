"""Live bytes for each parameter of a bf16 layer. -s shows the figures."""

import gc

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ottava

SIDE = 1024


def live_storages():
    """Of all ordinary tensors that Python can reach, which the parts of a weight are."""
    gc.collect()
    tensors = (o for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter))
    dense = (t for t in tensors if t.layout == torch.strided and not torch._is_functional_tensor(t))
    storages = (t.untyped_storage() for t in dense)
    # torch.compile's caches keep tensors of symbolic size, which hold no memory.
    return {storage._cdata: storage for storage in storages if storage.device.type != "meta"}


def live_bytes():
    return sum(storage.nbytes() for storage in live_storages().values())


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])  # the fewest scales, and the most
@pytest.mark.parametrize(
    ("mode", "use", "limit"),
    [
        ("plain", "step", 6.2),
        ("cached", "step", 8.2),
        ("packed", "step", 6.2),
        ("packed", "step in backward", 4.2),
        ("packed", "frozen", 1.05),
    ],
)
def test_bytes_after_a_backward_pass_and_a_step(device, recipe, mode, use, limit):
    x = torch.randn(2, SIDE, device=device, dtype=torch.bfloat16, requires_grad=True)
    _kept = live_storages()  # so that nothing of earlier tests is freed meanwhile
    before = live_bytes()
    layer = nn.Linear(SIDE, SIDE, False, device, torch.bfloat16).requires_grad_(use != "frozen")
    ottava.convert(layer, recipe, weights=mode)
    optimizer = ottava.optim.AdamW(layer.parameters(), step_in_backward=use == "step in backward")
    layer(x).sum().backward()
    optimizer.step()
    assert (layer.weight.grad is not None) == (use == "step")
    each = (live_bytes() - before) / SIDE**2
    print(f"{recipe}, {mode}, {use}: {each:.3f}")
    assert limit - 0.2 < each <= limit


def test_packing_needs_one_layer_of_extra_memory(device):
    peaks = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.ottava.pack_weight.default:
                peaks.append(live_bytes())
            return result

    model = nn.Sequential(*(nn.Linear(256, 256, False, device, torch.bfloat16) for _ in range(3)))
    before = live_bytes()
    with Watch():
        ottava.convert(model, weights="packed")
    assert len(peaks) == 3
    assert max(peaks) - before <= model[0].weight.nbytes + 64
