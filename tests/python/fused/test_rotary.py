"""Rotary positions in fused attention."""

import pytest
import torch

import ottava
from ottava.fused import rotary
from reference import assert_identical, error

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@pytest.fixture
def calls(monkeypatch):
    seen, rotate = [], rotary._rotate
    monkeypatch.setattr(rotary, "_rotate", lambda *args: seen.append(args[3]) or rotate(*args))
    return seen


def small_llama(device):
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = llama.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return ottava.convert(llama.LlamaForCausalLM(config).to(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tables", "size"), [(1, 128), (3, 20), (3, 2)])
def test_it_equals_transformers_in_float64(device, dtype, tables, size, calls):
    q = torch.randn(3, 7, 4, size).transpose(1, 2)
    k, dq, dk = torch.randn(3, 2, 7, size), torch.randn(q.shape), torch.randn(3, 2, 7, size)
    rounded = [each.to(dtype) for each in (q, k, *torch.randn(2, tables, 7, size), dq, dk)]

    def passes(apply, q, k, cos, sin, dq, dk):
        outputs = apply(q.requires_grad_(), k.requires_grad_(), cos, sin)
        return [*outputs, *torch.autograd.grad(outputs, (q, k), (dq, dk))]

    exact = passes(llama.apply_rotary_pos_emb, *(each.double() for each in rounded))
    ours = rotary._Namespace(vars(llama))["apply_rotary_pos_emb"]
    found = passes(ours, *(each.to(device) for each in rounded))
    assert len(calls) == 4
    assert max(map(error, found, exact)) < torch.finfo(dtype).eps


def test_a_converted_llama_uses_it(device, calls):
    tokens = torch.randint(32, (2, 9), device=device)
    small_llama(device)(tokens, labels=tokens).loss.backward()
    assert calls == [False, False, True, True]


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_patch_is_respected_from_the_next_call(device, calls, monkeypatch, name):
    model, tokens = small_llama(device), torch.randint(32, (2, 9), device=device)
    before = model(tokens).logits
    with monkeypatch.context() as patch:
        patch.setattr(llama, name, lambda q, *rest: (q, rest[0]) if rest else 0 * q)
        calls.clear()
        assert not torch.equal(model(tokens).logits, before)
        assert not calls
    assert_identical(model(tokens).logits, before)
