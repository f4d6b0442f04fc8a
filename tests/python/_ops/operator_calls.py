"""Sound calls of every operator, recorded from a workload, and ways to spoil their arguments."""

import ctypes
import mmap
from collections import defaultdict
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ottava
from ottava.distributed.fsdp import gathered
from ottava.experts import Experts
from ottava.fused import GatedMLP, Projections
from ottava.optim import AdamW
from ottava.weights.modes import MODES

ops = torch.ops.ottava
PLAIN = (torch.Tensor, torch.nn.Parameter)

OPERATORS = {
    name.removeprefix("ottava::"): getattr(ops, name.removeprefix("ottava::")).default
    for name in sorted(torch._C._dispatch_get_all_op_names())
    if name.startswith("ottava::")
}
TENSOR_OPERATORS = [
    name
    for name, operator in OPERATORS.items()
    if any("Tensor" in str(argument.type) for argument in operator._schema.arguments)
]


def _train(recipe, weights, states, grads, device):
    how = {"device": device, "recipe": recipe}
    model = torch.nn.ModuleList(
        [
            ottava.Linear(40, 24, **how),
            GatedMLP(24, 40, True, norm=torch.nn.RMSNorm(24, device=device), **how),
            Projections(24, [24, 8], **how),
            Experts(3, 24, 32, **how),
        ]
    )
    ottava.convert(model, recipe, weights=weights)
    optimizer = AdamW(model.parameters(), states=states, grads=grads, max_grad_norm=1.0)
    x = torch.randn(19, 40, device=device, requires_grad=True)
    shares, choices = torch.rand(19, 3, device=device).topk(2)
    model[3](
        sum(y.sum() for y in model[2](model[1](model[0](x)))) + x[:, :24], choices, shares
    ).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    model.load_state_dict(model.state_dict())


class _Source(SimpleNamespace):
    """Stands in for what FSDP2 has gathered."""


_kept = []


def _call_the_rest(device):
    torch.ops.ottava.rope(
        torch.randn(2, 3, 40, device=device), *torch.randn(2, 1, 3, 20, device=device), True
    )
    x = torch.randn(40, 24, device=device)
    cast = "e4m3/32x1/amax"
    q = ottava.quantize(x, block=(32, 1), both_layouts=True)
    ottava.matmul(q, q.t(), x[:, 0].contiguous())
    q.dequantize()
    ottava.quantize(x, scale=x.abs().max())
    ops.to_operand_layout(q.codes, q.scales, cast)
    ops.is_coarse(x.flatten().cpu())
    ops.decode_moments(ops.encode_moments(x[:2].clone(), "fp8"), 24, "fp8", False)

    scales = torch.zeros_like(q.scales)
    ops.propose_scales(scales, x, 0, 0, cast, None)
    ops.cast_shard(q.codes.clone(), scales, x, 0, 0, cast, x.new_zeros(1, dtype=torch.int32))
    for recipe, state in (("rowwise", None), ("delayed", x.new_zeros(3, 18))):
        bases = ops.operand_bases(x, recipe, 0, state)
        ops.cast_operand(x, recipe, 0, state, True, True, True, *bases)
    ops.matmul_into(x.new_zeros(40, 40), q.codes, q.scales, cast, x, None, "", None, x.dtype, 0)
    exponents = ops.propose_exponents(x)
    ops.decode_scaled_fp16(x.clone(), ops.encode_scaled_fp16(x, exponents, 3), exponents, 3, 0.5)
    ops.adamw_update(
        [x.bfloat16()], [x.half()], [x.new_ones(1)],
        [x.new_zeros(ops.state_bytes(x.numel(), "fp8", True), dtype=torch.uint8)],
        [x.new_zeros(1, dtype=torch.int64)], [0], x.new_tensor([1, 1, 0]), x.new_ones(1),
        [1e-3, 0.9, 0.99, 1e-8, 0.1], "fp8", True, True, [x.clone()],
    )  # fmt: skip
    ops.linear(x, x[:8].clone(), x[0, :8].clone(), None, "rowwise", False)
    ends = torch.tensor([9, 40], dtype=torch.int32)
    ops.grouped_linear(x, x[:16].view(2, 8, 24).clone(), ends, None, "rowwise", False, False, 0)
    ops.weight_operand(x, ottava.Recipe().text, False)

    source = _Source(operand=lambda transposed: (q.codes, q.scales), values=lambda: x)
    weight = gathered.GatheredWeight.of(source, cast, x.shape, x.dtype, x.device)
    _kept.append(weight)
    ops.gathered_operand(weight.handle, cast, False, 40, 24, x.device)
    ops.gathered_values(weight.handle, x.shape, x.dtype, x.device)


def copied(arguments):
    """With tensors of their own, laid out as before."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), list(arguments))


@cache
def sound_calls(device):
    """For each operator, a few lists of arguments."""
    calls = defaultdict(list)

    def recording(call):
        def record(operator, /, *arguments, **keywords):
            name = operator.__name__.removesuffix(".default")
            in_order = [*arguments, *keywords.values()]  # keywords follow the schema
            plain = all(
                type(leaf) in PLAIN for leaf in tree_leaves(in_order) if torch.is_tensor(leaf)
            )
            if str(operator).startswith("ottava.") and plain:
                calls[name].append(copied(in_order))
            return call(operator, *arguments, **keywords)

        return record

    overload, packet = torch._ops.OpOverload, torch._ops.OpOverloadPacket
    with (
        patch.object(overload, "__call__", recording(overload.__call__)),
        patch.object(packet, "__call__", recording(packet.__call__)),
    ):
        torch.manual_seed(0)
        _train("delayed", "plain", "fp8", "fp16", device)
        _train("mxfp8", "plain", "mxfp8", None, device)
        for mode in MODES[1:]:
            _train("blockwise", mode, "fp32", None, device)
            _train("tensorwise", mode, "hif8", None, device)
        _call_the_rest(device)
    return {name: found[:: -(-len(found) // 7)] for name, found in calls.items()}


def tensor_places(arguments):
    """Where each tensor is, as (list, index)."""
    lists = [arguments, *(value for value in arguments if isinstance(value, list))]
    return [(held, i) for held in lists for i, value in enumerate(held) if torch.is_tensor(value)]


def fenced(tensor):
    """A copy just before a page that may not be touched, so that an overrun is a crash."""
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.numel() == 0:
        return tensor
    size = -(-tensor.nbytes // 16) * 16
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, room + mmap.PAGESIZE)
    fence = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + room
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=room - size)
    return copy.view(tensor.shape).copy_(tensor)


def _freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def _offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


# Each keeps the shape and the values, so a call that accepts it must give the same results.
DISGUISES = {
    "complex": lambda t: t.float().to(torch.complex64),
    "sparse": lambda t: t.float().to_sparse(),
    "freed": _freed,
    "meta": lambda t: t.to("meta"),
    "spaced": lambda t: t.new_empty((*t.shape, 2))[..., 0].copy_(t),
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "misaligned": _offset,
}

_DTYPES = [
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu),
    *(torch.int64, torch.int32, torch.uint8, torch.bool),
]
_TEXTS = ["", "x", *ottava.RECIPES, "e5m2/3x5/pow2", "hif8/-1x-1/given", "fp32", "fp8", "silu"]


def spoiled(value, draw):
    """Another value, of the same type or None."""
    if draw.random() < 0.1:
        return None
    if isinstance(value, list) and value:
        i = draw.randrange(len(value))
        changed = [*value[:i], spoiled(value[i], draw), *value[i + 1 :]]
        return draw.choice([[], value[:-1], value + value[:1], changed, changed, changed])
    if torch.is_tensor(value):
        return _spoiled_tensor(value, draw)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw.choice([-(2**63), -1, 0, 1, 2, value - 1, value + 1, value * 2, 2**46, 2**62])
    if isinstance(value, float):
        return draw.choice([float("nan"), float("inf"), -1.0, 0.0])
    if isinstance(value, str):
        return draw.choice(_TEXTS)
    if isinstance(value, torch.dtype):
        return draw.choice(_DTYPES)
    return draw.choice([torch.ones(3), torch.float32, torch.device("meta")])


def _spoiled_tensor(tensor, draw):
    shape = list(tensor.shape) or [1]
    axis = draw.randrange(len(shape))
    kind = draw.randrange(6)
    if kind == 0:
        return torch.ones(shape, device=tensor.device).to(draw.choice(_DTYPES))
    if kind == 1:
        return torch.ones((), device=tensor.device).to(tensor.dtype).expand(shape)
    if kind == 2:
        noise = torch.randint(256, (tensor.nbytes,), dtype=torch.uint8, device=tensor.device)
        return noise.view(tensor.dtype).view(shape) if tensor.numel() else tensor
    if kind == 3:
        shape = draw.choice([[], [tensor.numel()], [1, *shape], [2, *shape], shape[::-1]])
    else:
        shape[axis] = draw.choice(
            [0, 1, shape[axis] // 2, max(shape[axis] - 1, 0), shape[axis] + 17]
        )
    return torch.ones(shape, device=tensor.device).to(tensor.dtype)
