"""The passes of a tensor-parallel layer whose other side is split by tokens.

A column-parallel layer gathers X and scatters dX; a row-parallel one scatters Y and gathers dY.
Inside a pass, tokens are in the order of the ranks that hold them.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ottava._ops import ops
from ottava._ops.layout import (
    DGRAD,
    FPROP,
    GRAD_OUTPUT,
    INPUT,
    WEIGHT,
    WGRAD,
    WHOLE,
    cast_of,
    history_layout,
    round_up,
    rules_of,
)
from ottava._torch.process_groups import take_largest
from ottava.distributed.tensor_parallel import sharing
from ottava.distributed.tensor_parallel.operand import Operand, multiply
from ottava.distributed.tensor_parallel.overlap import Gather, Scatter
from ottava.nn.autograd import restore, save
from ottava.recipe import Recipe, as_block
from ottava.weights import forward_operand
from ottava.weights.store import OperandParts


class CastResult(NamedTuple):
    """The results of one cast. Those that were not asked for hold nothing of use."""

    direct: Operand
    transposed: Operand
    amax: Tensor | None
    row_sum: Tensor | None


@dataclass(frozen=True)
class Plan:
    """One call of a layer.

    Attributes:
        recipe: as the device runs it.
        state: for delayed scaling.
        group: the ranks that split the layer.
        tokens: the leading axes of one rank's part of the sequence.
        axis: the one of them that is split.
        dtype: of the output.
    """

    recipe: Recipe
    state: Tensor | None
    group: dist.ProcessGroup
    tokens: tuple[int, ...]
    axis: int
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        return math.prod(self.tokens)

    @property
    def padded_rows(self) -> int:
        """One rank's rows, padded so that no block of tokens straddles two ranks."""
        casts = filter(None, (self.recipe.input, self.recipe.grad_output))
        step = math.lcm(*(side for cast in casts for side in as_block(cast.block)))
        return round_up(self.rows, step)

    def _has_fp8_transpose(self, role: int) -> bool:
        """Only wgrad takes the transposes of X and dY, and a recipe may want those exact."""
        return role == WEIGHT or not self.recipe.high_precision_weight_grad

    def cast(
        self, matrix: Tensor, role: int, direct: bool, transposed: bool, sum_rows: bool = False,
        bases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> CastResult:  # fmt: skip
        cast = cast_of(self.recipe.text, role)
        if cast is None:
            row_sum = matrix.sum(0, dtype=torch.float32) if sum_rows else None
            return CastResult(Operand(matrix), Operand(matrix.t()), None, row_sum)
        in_fp8 = self._has_fp8_transpose(role)
        codes, scales, codes_t, scales_t, amax, row_sum = ops.cast_operand(
            matrix, self.recipe.text, role, self.state, direct, transposed and in_fp8,
            sum_rows, *bases,
        )  # fmt: skip
        return CastResult(
            Operand(codes, scales, cast),
            Operand(codes_t, scales_t, cast) if in_fp8 else Operand(matrix.t()),
            amax if len(amax) else None,
            row_sum,
        )

    def cast_own_tokens(
        self, tensor: Tensor, role: int, transposed: bool, sum_rows: bool = False
    ) -> CastResult:
        """Casts this rank's tokens. Ranks agree on scales that span them, so wgrad is one GEMM."""
        matrix = tensor.reshape(self.rows, tensor.shape[-1])
        cast = cast_of(self.recipe.text, role)
        block = rules_of(cast).block if cast else None
        in_fp8 = transposed and self._has_fp8_transpose(role)
        if block is None or block[1] != -1 or not (in_fp8 or block == WHOLE):
            return self.cast(matrix, role, True, transposed, sum_rows)
        basis, basis_t = ops.operand_bases(matrix, self.recipe.text, role, self.state)
        if block != WHOLE:
            take_largest(basis_t, self.group)
            return self.cast(matrix, role, True, True, sum_rows, (basis, basis_t))
        take_largest(basis, self.group)
        result = self.cast(matrix, role, True, False, sum_rows, (basis, None))
        return result._replace(transposed=result.direct.t()) if in_fp8 else result

    def cast_all_tokens(
        self, tensor: Tensor, role: int, direct: bool, transposed: bool, sum_rows: bool = False
    ) -> CastResult:
        features = tensor.shape[-1]
        chunks = self.by_rank(tensor).reshape(self.group.size(), self.rows, features)
        if self.padded_rows != self.rows:
            chunks = pad(chunks, (0, 0, 0, self.padded_rows - self.rows))
        return self.cast(chunks.flatten(0, 1), role, direct, transposed, sum_rows)

    def by_rank(self, tensor: Tensor) -> Tensor:
        """A view of all tokens, with a leading axis of ranks."""
        sizes = self.group.size(), self.tokens[self.axis]
        return torch.unflatten(tensor, self.axis, sizes).movedim(self.axis, 0)

    def weight(self, parts: OperandParts, transposed: bool) -> tuple[Operand, Tensor | None]:
        """W or its transpose, cast if it is not yet, and the amax that a delayed scale records."""
        data, scales = parts
        if self.recipe.weight and not data.is_floating_point():
            return Operand(data, scales, self.recipe.weight.text), None
        result = self.cast(data, WEIGHT, not transposed, transposed)
        return result.transposed if transposed else result.direct, result.amax

    def gather(self, operand: Operand) -> Gather:
        return Gather(operand, self.group, same_scales=operand.block == WHOLE)

    def gathered_gemm(
        self, gather: Gather, b_t: Operand, bias: Tensor | None, features: int, gemm: int
    ) -> Tensor:
        tokens = list(self.tokens)
        tokens[self.axis] *= gather.size
        out = gather.data.new_empty(*tokens, features, dtype=self.dtype)
        gather.multiply(self.by_rank(out), b_t, bias, gemm)
        return out

    def scatter(
        self, a: Operand, b_t: Operand, bias: Tensor | None, features: int, gemm: int
    ) -> Scatter:
        chunks = [a.rows(rank * self.padded_rows, self.rows) for rank in range(self.group.size())]
        return Scatter(chunks, b_t, bias, self.group, (*self.tokens, features), self.dtype, gemm)

    def record(self, *amaxes: Tensor | None) -> None:
        """Records each operand's amax. Only backward does, so evaluation changes nothing."""
        for role, amax in enumerate(amaxes):
            if amax is not None and self.state is not None:
                self.state[role, history_layout(self.recipe.text).observed].clamp_(min=amax[0])


class _TransposedGather:
    """An all-gather of the [features, tokens] operand of wgrad."""

    def __init__(self, plan: Plan, local: Operand, direct: Gather | None = None) -> None:
        self._plan, self._local = plan, local
        # One scale, or none, serves either orientation, and then the rows that travel are tokens.
        self._by_token = local.block == WHOLE
        if not self._by_token:
            self._gather = Gather(local, plan.group, same_scales=local.block[1] == -1)
        elif direct is not None and direct.cast == local.cast:
            self._gather = direct
        else:
            self._gather = plan.gather(local.t())

    def result(self) -> Operand:
        gather, padded = self._gather, self._plan.padded_rows
        gather.wait()
        if self._by_token:
            data = _joined(gather.data, 0, padded).t()
        else:
            data = _joined(gather.data, 1, padded)
        scales, width = self._local.scales, self._local.block[1]
        if gather.scales is not None and width != -1:
            # Blocks of padding alone get a finite scale, from these zero bytes.
            scales = _joined(gather.scales, 1, padded // width)
        return Operand(data, scales, self._local.cast)


def _joined(chunks: Tensor, axis: int, length: int) -> Tensor:
    """The ranks' matrices side by side along `axis`, each filled up with zero bytes."""
    missing = length - chunks.shape[axis + 1]
    bits = chunks.view(torch.uint8) if chunks.element_size() == 1 else chunks
    if missing:
        bits = pad(bits, (0, missing) if axis else (0, 0, 0, missing))
    return bits.movedim(0, axis).flatten(axis, axis + 1).view(chunks.dtype)


def _save(
    ctx: Any, plan: Plan, input: Tensor, x: CastResult, weight: Tensor, weight_amax: Tensor | None
) -> None:
    x_t = x.transposed
    x_scales = x_t.scales if weight.requires_grad else None
    save(ctx, input, x_t.data, (weight,), x_scales, x.amax, weight_amax)
    ctx.plan, ctx.input_cast = plan, x_t.cast
    ctx.weight_shape, ctx.weight_dtype = weight.shape, weight.dtype


def _restore(ctx: Any) -> tuple[Plan, Operand, OperandParts, list[Tensor | None]]:
    """What `_save` kept: the plan, the transpose of X, the weight, and the amaxes of both."""
    x_t, weight, x_scales, *amaxes = restore(ctx, ctx.plan.recipe.text)
    return ctx.plan, Operand(x_t, x_scales, ctx.input_cast), weight, amaxes


def _weight_grad(ctx: Any, dy_t: Operand, x_t: Operand) -> Tensor:
    out = x_t.data.new_empty(ctx.weight_shape, dtype=ctx.weight_dtype)
    return multiply(out, dy_t, x_t, precision=ctx.plan.dtype, gemm=WGRAD)


class GatheredInput(torch.autograd.Function):
    """This rank's tokens in, and all tokens of this rank's output features out."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, training: bool,
        reader: object,
    ) -> Tensor:  # fmt: skip
        transposed = training and weight.requires_grad

        def cast_and_gather() -> tuple[CastResult, Gather]:
            x = plan.cast_own_tokens(input, INPUT, transposed)
            return x, plan.gather(x.direct)

        kind = plan.recipe, plan.group, transposed
        x, gather = sharing.once_for_all_readers(input, kind, reader, cast_and_gather)
        w, weight_amax = plan.weight(forward_operand(weight, plan.recipe.text), False)
        _save(ctx, plan, input, x, weight, weight_amax)
        return plan.gathered_gemm(gather, w, bias, len(weight), FPROP)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan, x_t, weight, amaxes = _restore(ctx)
        wants_dx, wants_dw, wants_db = ctx.needs_input_grad[:3]
        inputs = scatter = dw = None
        if wants_dw:
            inputs = _TransposedGather(plan, x_t)
        dy = plan.cast_all_tokens(grad_output, GRAD_OUTPUT, wants_dx, wants_dw, wants_db)
        plan.record(*amaxes, dy.amax)
        if wants_dx:
            w_t, _ = plan.weight(weight, True)
            scatter = plan.scatter(dy.direct, w_t, None, ctx.weight_shape[1], DGRAD)
        if inputs:
            dw = _weight_grad(ctx, dy.transposed, inputs.result())
        dx = scatter.result() if scatter else None
        return dx, dw, dy.row_sum if wants_db else None, None, None, None


class ScatteredOutput(torch.autograd.Function):
    """All tokens of this rank's input features in, and this rank's tokens out."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, training: bool
    ) -> Tensor:
        x = plan.cast_all_tokens(input, INPUT, True, training and weight.requires_grad)
        w, weight_amax = plan.weight(forward_operand(weight, plan.recipe.text), False)
        _save(ctx, plan, input, x, weight, weight_amax)
        return plan.scatter(x.direct, w, bias, len(weight), FPROP).result()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan, x_t, weight, amaxes = _restore(ctx)
        wants_dx, wants_dw, wants_db = ctx.needs_input_grad[:3]
        dy = plan.cast_own_tokens(grad_output, GRAD_OUTPUT, wants_dw, wants_db)
        plan.record(*amaxes, dy.amax)
        gather = plan.gather(dy.direct) if wants_dx else None
        gradients = _TransposedGather(plan, dy.transposed, gather) if wants_dw else None
        dx = dw = None
        if gather:
            w_t, _ = plan.weight(weight, True)
            dx = plan.gathered_gemm(gather, w_t, None, ctx.weight_shape[1], DGRAD)
        if gradients:
            dw = _weight_grad(ctx, gradients.result(), x_t)
        if wants_db:
            dist.all_reduce(dy.row_sum, group=plan.group)
        return dx, dw, dy.row_sum if wants_db else None, None, None
