"""The layer under autocast, checkpointing, inference mode and torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ottava
from reference import assert_identical, error, passes


def network(recipe, device):
    model = nn.Sequential(nn.Linear(48, 40), nn.ReLU(inplace=True), nn.Linear(40, 48))
    return ottava.convert(model.to(device), recipe)


def train(model, batches, forward=None, between=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in batches:
        between()
        (forward or model)(x.clone().requires_grad_()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def batches_of(device, lengths=(9, 9, 9)):
    return [torch.randn(2, n, 48, device=device) * (1 + step) for step, n in enumerate(lengths)]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_evaluation_leaves_the_run_unchanged(recipe, mode, device):
    model, batches = network(recipe, device), batches_of(device)
    expected = train(copy.deepcopy(model), batches)

    def evaluate():
        with mode():
            model(100 * batches[0])

    assert_identical(train(model, batches, between=evaluate), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast_input", [False, True])
def test_autocast_dtypes_are_those_of_nn_linear(recipe, dtype, cast_input, device):
    plain = nn.Linear(48, 40, device=device)
    layer = ottava.convert(copy.deepcopy(plain), recipe)
    x = torch.randn(30, 48, device=device, dtype=dtype if cast_input else torch.float32)
    dy = torch.randn(30, 40, device=device, dtype=dtype)
    with torch.autocast(device.type, dtype):
        for actual, expected in zip(passes(layer, x, dy), passes(plain, x, dy), strict=True):
            assert actual.dtype == expected.dtype
            assert error(actual, expected) < 0.08


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(recipe, reentrant, device):
    model, batches = network(recipe, device), batches_of(device)
    expected = train(copy.deepcopy(model), batches)
    actual = train(model, batches, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_identical(actual, expected)


def test_two_forwards_and_a_retained_graph_change_no_bit(recipe, device):
    model, (first, second, _) = network(recipe, device), batches_of(device)
    train(model, [first])
    parameters = list(model.parameters())
    expected = [torch.autograd.grad(model(x).sum(), parameters) for x in (first, second)]
    losses = [model(x).sum() for x in (first, second)]
    for index in (0, 1, 0):
        actual = torch.autograd.grad(losses[index], parameters, retain_graph=True)
        assert_identical(actual, expected[index])


def test_compiles_whole_and_at_most_twice_over_five_lengths(recipe, device):
    torch.compiler.reset()
    model, batches = network(recipe, device), batches_of(device, (8, 3, 17, 64, 300))
    expected = train(copy.deepcopy(model), batches)
    counter = CompileCounterWithBackend("aot_eager")
    actual = train(model, batches, torch.compile(model, fullgraph=True, backend=counter))
    assert counter.frame_count <= 2
    assert_identical(actual, expected)


def test_inductor_keeps_results_and_scale_state(device):
    torch.compiler.reset()
    model = ottava.convert(nn.Sequential(nn.Linear(48, 40), nn.Linear(40, 48)), "delayed")
    model, batches = model.to(device), batches_of(device, (8, 3, 70))
    expected = train(copy.deepcopy(model), batches)
    assert_identical(train(model, batches, torch.compile(model, fullgraph=True)), expected)


def test_second_derivatives_are_refused(device):
    x = torch.randn(4, 48, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(network("tensorwise", device)(x).sum(), x, create_graph=True)


def test_runs_on_the_meta_device(recipe):
    with torch.device("meta"):
        model = network(recipe, "meta")
        model(torch.empty(3, 48)).sum().backward()
    assert model[0].weight.grad.shape == (40, 48)


def test_selective_checkpointing_changes_no_bit(device):
    model, batches = network("delayed", device), batches_of(device)
    model[1].inplace = False
    expected = train(copy.deepcopy(model), batches)

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.ottava.linear_forward.default])

    def forward(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    assert_identical(train(model, batches, forward), expected)


def test_saved_tensors_may_come_back_at_any_address(recipe, device):
    model, batches = network(recipe, device), batches_of(device)
    expected = train(copy.deepcopy(model), batches)

    def shifted(saved):
        return saved.new_empty(saved.numel() + 1)[1:].view(saved.shape).copy_(saved.detach())

    with torch.autograd.graph.saved_tensors_hooks(shifted, lambda saved: saved):
        assert_identical(train(model, batches), expected)


def test_a_compiled_delayed_layer_may_be_checkpointed_and_used_twice(device):
    torch.compiler.reset()
    model, batches = network("delayed", device), batches_of(device, (8, 3, 17))
    twin = copy.deepcopy(model)
    expected = train(twin, batches, lambda x: twin(3 * twin(x)))

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def forward(x):
        return model(3 * checkpoint(model, x, use_reentrant=False))

    assert_identical(train(model, batches, forward), expected)
