# The operators' schemas as types. tests/python/_ops/test_signatures.py holds the two together.

from collections.abc import Sequence

import torch
from torch import Tensor

def accumulate_gradient(
    data: Tensor, scale: Tensor, addend: Tensor, alpha: float, overwrite: bool
) -> None: ...
def adamw_update(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    scales: Sequence[Tensor],
    moments: Sequence[Tensor],
    steps: Sequence[Tensor],
    offsets: Sequence[int],
    status: Tensor,
    device_lr: Tensor | None,
    numbers: Sequence[float],
    states: str,
    amsgrad: bool,
    maximize: bool,
    masters: Sequence[Tensor],
) -> None: ...
def adamw_update_packed(
    codes: Sequence[Tensor],
    remainders: Sequence[Tensor],
    sides: Sequence[int],
    casts: str,
    gradients: Sequence[Tensor],
    scales: Sequence[Tensor],
    moments: Sequence[Tensor],
    steps: Sequence[Tensor],
    offsets: Sequence[int],
    status: Tensor,
    device_lr: Tensor | None,
    numbers: Sequence[float],
    states: str,
    amsgrad: bool,
    maximize: bool,
) -> None: ...
def add_squared_norm(
    total: Tensor, gradients: Sequence[Tensor], scales: Sequence[Tensor], weight: float
) -> None: ...
def advance_histories(states: Sequence[Tensor], recipes: Sequence[str]) -> None: ...
def audit_attach(audit: int, weight_of: int | None = None) -> None: ...
def audit_close(audit: int) -> None: ...
def audit_findings(audit: int, layer: int) -> str: ...
def audit_open(
    recipe: str, unquantised: bool, tolerance: float | None, shares_amaxes: bool, scales_loss: bool
) -> int: ...
def audit_take_fault(audit: int) -> tuple[int, str | None]: ...
def cast_operand(
    input: Tensor,
    recipe: str,
    role: int,
    state: Tensor | None,
    direct: bool,
    transposed: bool,
    sum_rows: bool,
    basis: Tensor | None,
    basis_t: Tensor | None,
) -> list[Tensor]: ...
def cast_shard(
    codes: Tensor,
    scales: Tensor,
    values: Tensor,
    first_row: int,
    first_col: int,
    cast: str,
    skip: Tensor | None,
) -> None: ...
def cast_traits(cast: str) -> tuple[bool, bool, bool]: ...
def check_cast(cast: str) -> str: ...
def check_recipe(recipe: str) -> str: ...
def compute_step_status(
    squared_norm: Tensor,
    skips: Tensor | None,
    max_norm: float,
    loss_scale: Tensor | None,
    overflow: Tensor | None,
) -> Tensor: ...
def cpu_instruction_set() -> str: ...
def decode_moments(moments: Tensor, count: int, states: str, amsgrad: bool) -> Tensor: ...
def decode_scaled_fp16(
    values: Tensor, halves: Tensor, exponents: Tensor, terms: int, factor: float
) -> None: ...
def dequantize(codes: Tensor, scales: Tensor, cast: str, dtype: torch.dtype) -> Tensor: ...
def encode_moments(values: Tensor, states: str) -> Tensor: ...
def encode_scaled_fp16(values: Tensor, exponents: Tensor, terms: int) -> Tensor: ...
def fixed_sizes() -> tuple[int, int, int]: ...
def fold_recipe(recipe: str) -> str: ...
def format_names() -> list[str]: ...
def fused_backward(
    signals: Sequence[Tensor],
    input: Tensor | None,
    norm_weight: Tensor | None,
    epsilon: float | None,
    offset: float,
    weights: Sequence[Tensor | None],
    weight_scales: Sequence[Tensor | None],
    amaxes: Sequence[Tensor],
    states: Sequence[Tensor],
    recipe: str,
    activation: str | None,
    in_features: int,
    input_dtype: torch.dtype,
    of_input: bool,
    grad_weights: Sequence[Tensor],
    grad_biases: Sequence[Tensor],
) -> Tensor: ...
def fused_forward(
    input: Tensor,
    input_amax: Tensor | None,
    weights: Sequence[Tensor],
    weight_scales: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    states: Sequence[Tensor],
    recipe: str,
    out_features: Sequence[int],
    activation: str | None,
    dtype: torch.dtype,
    save_input: bool,
) -> tuple[list[Tensor], Tensor, list[Tensor]]: ...
def gate_backward(grad_output: Tensor, projected: Tensor, activation: str) -> Tensor: ...
def gate_forward(projected: Tensor, activation: str) -> Tensor: ...
def grouped_backward(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    transposed: bool,
    offsets: Tensor,
    single_launch: bool,
    amax: Tensor,
    state: Tensor | None,
    slot: int,
    recipe: str,
    in_features: int,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]: ...
def grouped_forward(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    transposed: bool,
    offsets: Tensor,
    single_launch: bool,
    state: Tensor | None,
    slot: int,
    recipe: str,
    out_features: int,
    dtype: torch.dtype,
    save_input: bool,
) -> tuple[Tensor, Tensor, Tensor]: ...
def grouped_linear(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor,
    state: Tensor | None,
    recipe: str,
    transposed: bool,
    single_launch: bool,
    slot: int,
) -> Tensor: ...
def history_layout(recipe: str) -> tuple[int, int, int]: ...
def is_coarse(sample: Tensor) -> bool: ...
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    transposed: bool,
) -> Tensor: ...
def linear_backward(
    grad_output: Tensor,
    input: Tensor | None,
    input_scales: Tensor | None,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    amax: Tensor | None,
    state: Tensor | None,
    recipe: str,
    in_features: int,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]: ...
def linear_forward(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    state: Tensor | None,
    recipe: str,
    out_features: int,
    dtype: torch.dtype,
    save_input: bool,
) -> tuple[Tensor, Tensor, Tensor]: ...
def matmul(
    a: Tensor,
    a_scales: Tensor | None,
    a_cast: str,
    b_t: Tensor,
    b_scales: Tensor | None,
    b_cast: str,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor: ...
def matmul_into(
    out: Tensor,
    a: Tensor,
    a_scales: Tensor | None,
    a_cast: str,
    b_t: Tensor,
    b_scales: Tensor | None,
    b_cast: str,
    bias: Tensor | None,
    precision: torch.dtype,
    gemm: int | None,
) -> None: ...
def native_gemms(recipe: str, device: torch.device) -> int: ...
def operand_bases(
    input: Tensor, recipe: str, role: int, state: Tensor | None
) -> tuple[Tensor, Tensor]: ...
def operand_layout(cast: str) -> list[int]: ...
def pack_weight(values: Tensor, cast: str, key: Tensor | None) -> tuple[Tensor, Tensor]: ...
def plan_groups(
    recipe: str,
    device: torch.device,
    dtype: torch.dtype,
    groups: int,
    in_features: int,
    out_features: int,
    training: bool,
) -> tuple[bool, int]: ...
def propose_exponents(values: Tensor) -> Tensor: ...
def propose_scales(
    scales: Tensor, values: Tensor, first_row: int, first_col: int, cast: str, skip: Tensor | None
) -> None: ...
def quantize(
    input: Tensor,
    cast: str,
    gradient: bool,
    direct: bool,
    transposed: bool,
    basis: Tensor | None,
    basis_t: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
def recipe_cast(recipe: str, role: int) -> str | None: ...
def recipe_names() -> list[str]: ...
def recipe_traits(recipe: str) -> tuple[bool, bool]: ...
def refresh_cache(
    values: Tensor, clock: Tensor, version: Tensor, operand: Tensor, cast: str, transposed: bool
) -> Tensor: ...
def resolve_recipe(recipe: str, device: torch.device) -> str: ...
def rms_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    epsilon: float,
    offset: float,
    of_input: bool,
    of_weight: bool,
) -> tuple[Tensor, Tensor]: ...
def rms_norm_forward(
    input: Tensor,
    weight: Tensor | None,
    epsilon: float,
    offset: float,
    dtype: torch.dtype,
    recipe: str | None,
) -> tuple[Tensor, Tensor]: ...
def rope(input: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor: ...
def route_choices(
    choices: Tensor, experts: int, alignment: int, single_launch: bool
) -> tuple[Tensor, Tensor, Tensor]: ...
def saved_amax_count(recipe: str, weight_is_cast: bool) -> int: ...
def state_bytes(count: int, states: str, amsgrad: bool) -> int: ...
def to_operand_layout(codes: Tensor, scales: Tensor, cast: str) -> Tensor: ...
def transpose_weight(
    codes: Tensor, remainder: Tensor, rows: int, cols: int, cast: str
) -> Tensor: ...
def unpack_weight(
    codes: Tensor,
    remainder: Tensor,
    rows: int,
    cols: int,
    cast: str,
    first: int,
    count: int,
    dtype: torch.dtype,
    key: Tensor | None,
) -> Tensor: ...
def weight_operand(weight: Tensor, recipe: str, transposed: bool) -> list[Tensor]: ...
