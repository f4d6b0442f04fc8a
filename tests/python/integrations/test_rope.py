"""RoPE in fused attention."""

import functools
import inspect

import pytest
import torch

import ottava
from ottava._ops import ops
from ottava.integrations.transformers import rope
from reference import assert_identical, error

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@pytest.fixture
def calls(monkeypatch):
    seen, rotate = [], ops.rope
    monkeypatch.setattr(ops, "rope", lambda *args: seen.append(args[3]) or rotate(*args))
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
    ours = rope._Namespace(vars(llama))["apply_rotary_pos_emb"]
    found = passes(ours, *(each.to(device) for each in rounded))
    assert len(calls) == 4
    assert max(map(error, found, exact)) < torch.finfo(dtype).eps


def test_a_converted_llama_uses_it(device, calls):
    tokens = torch.randint(32, (2, 9), device=device)
    small_llama(device)(tokens, labels=tokens).loss.backward()
    assert calls == [False, False, True, True]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_padded_rows_equals_transformers_rotation(device, monkeypatch, cache):
    model, tokens = small_llama(device).eval(), torch.randint(32, (2, 9), device=device)
    mask = torch.ones_like(tokens)
    mask[0, :4] = 0  # so that the rows' positions differ
    options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    found = torch.stack(model.generate(tokens, **options).logits)
    monkeypatch.setattr(rope, "fits", lambda *_: False)
    assert error(found, torch.stack(model.generate(tokens, **options).logits)) < 0.05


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


def test_the_compiler_may_meet_the_copy_and_then_the_original(device):
    """It meets the copy when it has given up on the frame that calls it."""
    model, x = small_llama(device).model, torch.randn(2, 9, 64, device=device)
    ottava.convert(model, exclude="*")
    attention = model.layers[0].self_attn
    tables = model.rotary_emb(x, torch.arange(9, device=device)[None])
    original = inspect.unwrap(type(attention).forward)
    expected = original(attention, x, tables, None)[0]

    @torch.compiler.disable(recursive=False)
    def call(forward):
        return forward(attention, x, tables, None)

    torch.compiler.reset()
    compiled = torch.compile(lambda forward: call(forward)[0], backend="eager")
    for forward in (rope.with_fused_rope(original), original) * 2:
        assert error(compiled(forward), expected) < 1e-5


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_graph_break_inside_attention(device):
    model, tokens = small_llama(device), torch.randint(32, (2, 9), device=device)
    projection = model.model.layers[0].self_attn.o_proj
    projection.register_forward_hook(torch.compiler.disable(lambda *_: None))
    expected = model(tokens).logits
    torch.compiler.reset()
    assert error(torch.compile(model, backend="eager")(tokens).logits, expected) < 0.05


def test_a_decorator_keeps_its_empty_cells_and_sees_the_same_function():
    def inner():
        """Text."""

    @functools.wraps(inner)
    def outer(unset=False):
        return later if unset else (inner.__qualname__, inner.__doc__)

    assert rope.with_fused_rope(outer)() == outer()
    later = 1
    assert rope.with_fused_rope(outer)(unset=True) == 1
