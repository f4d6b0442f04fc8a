"""Every registered operator, called directly. A crash shows its arguments under `pytest -s`."""

import contextlib
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from _ops.operator_calls import (
    DISGUISES,
    OPERATORS,
    TENSOR_OPERATORS,
    copied,
    fenced,
    sound_calls,
    spoiled,
    tensor_places,
)

REFUSALS = (ValueError, TypeError, RuntimeError, IndexError, MemoryError)

# It fills a cache. Were that declared, compiled code would copy the cache and drop the result.
HIDDEN_WRITES = {"refresh_cache": {"version", "operand"}}


def calls_of(name, device):
    calls = sound_calls(device).get(name)
    assert calls, f"no sound call of {name} is known: add one to operator_calls.py"
    return calls


def outline(arguments):
    return tree_map_only(torch.Tensor, lambda t: (t.dtype, *t.shape), arguments)


def effects(name, arguments):
    """What a call returns, and the arguments that it declares written."""
    declared = zip(arguments, OPERATORS[name]._schema.arguments, strict=False)
    written = [value for value, argument in declared if argument.is_write]
    return tree_leaves([OPERATORS[name](*arguments), written])


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", TENSOR_OPERATORS)
def test_a_disguised_tensor_is_refused_or_changes_nothing(name, disguise, device):
    for call in calls_of(name, device):
        expected = effects(name, copied(call))
        places = range(len(tensor_places(call)))
        for place in random.Random(0).sample(places, min(len(places), 16)):
            arguments = copied(call)
            held, i = tensor_places(arguments)[place]
            if held[i].numel() == 0 or (disguise == "meta" and len(places) == 1):
                continue
            held[i] = DISGUISES[disguise](held[i])
            try:
                actual = effects(name, arguments)
            except REFUSALS:
                continue
            torch.testing.assert_close(
                actual, expected, equal_nan=True, msg=f"tensor {place} of {outline(call)}"
            )


@pytest.mark.parametrize("name", TENSOR_OPERATORS)
def test_spoiled_arguments_never_crash(name, device):
    draw = random.Random(name)
    refused = 0
    for _ in range(300):
        arguments = copied(draw.choice(calls_of(name, device)))
        for i in draw.sample(range(len(arguments)), min(draw.choice([1, 1, 2, 3]), len(arguments))):
            arguments[i] = spoiled(arguments[i], draw)
        print(name, outline(arguments))
        try:
            OPERATORS[name](*tree_map_only(torch.Tensor, fenced, arguments))
        except REFUSALS:
            refused += 1
    assert refused > 30
    torch.ones(1, device=device).item()  # a GPU reports a stray access only now


@pytest.mark.parametrize("name", sorted(set(OPERATORS) - set(TENSOR_OPERATORS)))
def test_operators_without_tensors_never_crash(name, device):
    draw = random.Random(name)
    examples = {"int": 0, "bool": True, "str": "", "float": 1.0, "Device": device}
    examples |= {"ScalarType": torch.float32}
    types = [
        str(a.real_type).removeprefix("Optional[").strip("]")
        for a in OPERATORS[name]._schema.arguments
    ]
    for _ in range(100):
        arguments = [examples[kind] for kind in types]
        arguments = [v if draw.random() < 0.3 else spoiled(v, draw) for v in arguments]
        print(name, arguments)
        with contextlib.suppress(*REFUSALS):
            OPERATORS[name](*arguments)
    with pytest.raises(REFUSALS):
        OPERATORS[name](*[torch.ones(2, 2)] * max(len(types), 1))


# is_coarse answers in Python, so no compiler can trace it.
@pytest.mark.parametrize("name", [name for name in TENSOR_OPERATORS if name != "is_coarse"])
def test_opcheck(name, device):
    for i, call in enumerate(calls_of(name, device)):
        checks = ["test_autograd_registration", "test_faketensor"]
        checks += ["test_aot_dispatch_dynamic"] if i == 0 else []
        checks += [] if name in HIDDEN_WRITES else ["test_schema"]
        torch.library.opcheck(OPERATORS[name], copied(call), test_utils=checks)


@pytest.mark.parametrize("name", HIDDEN_WRITES)
def test_a_hidden_write_reaches_only_its_cache(name, device):
    """In place of opcheck's test_schema."""
    for call in calls_of(name, device):
        arguments = copied(call)
        result = OPERATORS[name](*arguments)
        for schema, before, after in zip(
            OPERATORS[name]._schema.arguments, call, arguments, strict=True
        ):
            if isinstance(after, torch.Tensor):
                assert not torch._C._is_alias_of(result, after)
                assert schema.name in HIDDEN_WRITES[name] or torch.equal(before, after)
