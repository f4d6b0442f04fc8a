"""A small Llama-style language model over bytes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ottava.fused import registry

VOCABULARY = 256
NORM_EPS = 1e-5
ROTARY_BASE = 10_000.0


def rotary_phases(length: int, head_size: int, device: torch.device) -> Tensor:
    """Return the unit complex numbers, [length, 1, head_size / 2], that encode positions."""
    speeds = ROTARY_BASE ** -(torch.arange(0, head_size, 2, device=device) / head_size)
    angles = torch.outer(torch.arange(length, device=device), speeds).unsqueeze(1)
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, phases: Tensor) -> Tensor:
    """Rotate each pair of channels in x, [batch, length, heads, head_size], by its phase."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * phases).flatten(-2).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Apply causal attention to operands of shape [batch, heads, length, head_size]."""
    if q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    # On the CPU, PyTorch's attention is faster in fp32 than in bf16.
    with torch.autocast("cpu", enabled=False):
        mixed = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    return mixed.to(q.dtype)


class Attention(nn.Module):
    """Causal self-attention with rotary positions."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, phases: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, phases), rotate(k, phases), v))
        output: Tensor = self.o_proj(attend(q, k, v).transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    """The gated feed-forward network."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(width, 2 * hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        output: Tensor = self.down_proj(F.silu(gate) * up)
        return output


class Block(nn.Module):
    """Attention, then a feed-forward network, each after a norm and added to the stream."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.mlp = SwiGLU(width, 3 * width)

    def forward(self, x: Tensor, phases: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), phases)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


_SUBLAYERS = registry.Sublayer("attention_norm", "attention"), registry.Sublayer("mlp_norm", "mlp")
registry.register(f"{__name__}.Block", registry.Block(_SUBLAYERS))
registry.register(f"{__name__}.Attention", registry.Attention(("qkv_proj",)))
registry.register(f"{__name__}.SwiGLU", registry.MLP(("gate_up_proj", "down_proj"), "silu"))


class ByteModel(nn.Module):
    """Maps bytes, [batch, length], to the logits of each next byte."""

    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                # Shrinking what is added to the stream keeps its size independent of the depth.
                terms = 2 * layers if name.endswith(("o_proj", "down_proj")) else 1
                nn.init.normal_(module.weight, std=0.5 / math.sqrt(module.in_features * terms))

    def forward(self, tokens: Tensor) -> Tensor:
        phases = rotary_phases(tokens.size(1), self.head_size, tokens.device)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, phases)
        logits: Tensor = self.lm_head(self.norm(x))
        return logits
