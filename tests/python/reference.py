"""The arithmetic again, in NumPy and float64, sharing no code with the product."""

import io

import ml_dtypes
import numpy as np
import torch

LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "hif8": 32768.0}
ML_DTYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}

# (format, block, rule) for X, W and dY.
RECIPES = {
    "tensorwise": [("e4m3", None, "amax"), ("e4m3", None, "amax"), ("e5m2", None, "amax")],
    "rowwise": [("e4m3", (1, -1), "pow2")] * 3,
    "blockwise": [("e4m3", block, "pow2") for block in [(1, 128), (128, 128), (1, 128)]],
    "mxfp8": [("e4m3", (1, 32), "pow2")] * 3,
    "mxfp8-32x32": [("e4m3", block, "pow2") for block in [(1, 32), (32, 32), (1, 32)]],
    "hif8": [("hif8", None, "amax")] * 3,
}
RECIPES["delayed"] = RECIPES["tensorwise"]  # until it has a history


def hif8_value(code):
    special = {0x00: 0.0, 0x80: np.nan, 0x6F: np.inf, 0xEF: -np.inf}
    if code in special:
        return special[code]
    sign, bits = -1 if code >> 7 else 1, f"{code:08b}"[1:]
    for prefix, width in [("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)]:
        if bits.startswith(prefix):
            exponent, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            power = int("1" + exponent[1:], 2) * (-1 if exponent[0] == "1" else 1) if width else 0
            return sign * 2.0**power * (1 + int(mantissa, 2) / 2 ** len(mantissa))
    return sign * 2.0 ** (int(bits, 2) - 23)


_HIF8_GRID = np.array(sorted(v for v in map(hif8_value, range(128)) if np.isfinite(v)))


def round_to(values, format):
    """Finite float32 values, rounded to the format's, as float64."""
    values = np.clip(values, -LARGEST[format], LARGEST[format])
    if format != "hif8":
        return values.astype(ML_DTYPES[format]).astype(np.float64)
    midpoints = (_HIF8_GRID[1:] + _HIF8_GRID[:-1]) / 2
    return np.sign(values) * _HIF8_GRID[np.searchsorted(midpoints, np.abs(values), side="right")]


def thresholds(shape, width, origin=(0, 0)):
    """How far along its gap each element of a weight must lie to be rounded up."""
    row, col = (
        np.uint32(0x2545F491) + 2 * np.arange(first, first + size, dtype=np.uint32)
        for first, size in zip(origin, shape, strict=True)
    )
    x = row[:, None] * col
    uniform = (x * (x * np.uint32(0x85EBCA6A) + np.uint32(0x9E3779B9))) / 2**32
    return 0.5 + (0.5 - uniform) * width


def magnitudes(format):
    if format == "hif8":
        return _HIF8_GRID
    values = np.arange(128, dtype=np.uint8).view(ML_DTYPES[format]).astype(np.float64)
    return values[np.isfinite(values)]


def round_at(values, format, threshold):
    """As round_to, under a dither."""
    grid = magnitudes(format)
    size = np.minimum(np.abs(values), grid[-1]).astype(np.float64)
    below = np.minimum(np.searchsorted(grid, size, side="right"), len(grid) - 1) - 1
    if format == "hif8":  # whose thresholds count from the neighbour towards minus infinity
        threshold = np.where(values < 0, 1 - threshold, threshold)
    up = (size - grid[below]) / np.diff(grid)[below] >= threshold
    return np.sign(values) * grid[below + up]


def weight_dither(weight):
    """The width of the dither of a plain weight that was not born in FP8."""
    return 0 if weight.dtype == torch.bfloat16 else 1 / 4


def as_array(tensor):
    return tensor.detach().cpu().double().numpy()


def quantize(tensor, format="e4m3", block=None, rule="amax", gradient=False, dither=0):
    """The dequantised matrix and its scales. A number as the rule is the scale."""
    x = as_array(tensor)
    height, width = (n if b == -1 else b for b, n in zip(block or (-1, -1), x.shape, strict=True))
    amax = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[0], height), axis=0)
    amax = np.maximum.reduceat(amax, np.arange(0, x.shape[1], width), axis=1)
    top = LARGEST[format] if format != "hif8" else 224.0 if gradient else 15.0
    with np.errstate(divide="ignore"):
        if rule == "amax":
            scales = amax / top
        elif rule == "pow2":
            scales = 2 ** np.ceil(np.log2(amax / top))
        elif rule == "pow2-floor":
            scales = 2 ** (np.floor(np.log2(amax)) - np.floor(np.log2(top)))
        else:
            scales = np.full_like(amax, rule)
    scales = np.clip(scales, 2.0**-126, 2.0**126).astype(np.float32)
    spread = scales.repeat(height, 0).repeat(width, 1)[: x.shape[0], : x.shape[1]]
    scaled = x.astype(np.float32) * (1 / spread)
    if dither:
        return round_at(scaled, format, thresholds(x.shape, dither)) * spread, scales
    return round_to(scaled, format) * spread, scales


def layer(x, w, bias, dy, casts):
    """Y, dX, dW and the bias gradient. A cast of None leaves its operand as it is."""

    def operand(matrix, role):
        if casts[role] is None:
            return as_array(matrix)
        dither = weight_dither(matrix) if role == 1 else 0
        return quantize(matrix, *casts[role], gradient=role == 2, dither=dither)[0]

    x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    y = operand(x, 0) @ operand(w, 1).T + (0 if bias is None else as_array(bias))
    dx = operand(dy, 2) @ operand(w.T, 1).T
    dw = operand(dy.T, 2) @ operand(x.T, 0).T
    return y, dx, dw, as_array(dy).sum(0)


def error(actual, expected):
    """The relative L2 norm of the difference."""
    actual, expected = (as_array(v) if torch.is_tensor(v) else v for v in (actual, expected))
    return np.linalg.norm(actual.reshape(expected.shape) - expected) / np.linalg.norm(expected)


def share(actual, expected):
    """How much of `expected` is in `actual`."""
    actual, expected = as_array(actual), as_array(expected)
    return np.vdot(actual, expected) / np.vdot(expected, expected)


def product_tolerance(dtype, device):
    """fp32 accumulation and one rounding; FP8 tensor cores keep about 14 bits as they add."""
    rounding = 1e-6 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    return rounding + (2e-3 if device.type == "cuda" else 0)


def passes(module, x, dy):
    """A module's output, then the gradients of its input and of its parameters."""
    x = x.detach().requires_grad_()
    y = module(x)
    return (y.detach(), *torch.autograd.grad(y, (x, *module.parameters()), dy))


def is_saved_as_plain_tensors(state):
    """Whether it loads where no class of ottava's is known."""
    file = io.BytesIO()
    torch.save(state, file)
    return b"ottava" not in file.getvalue()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
