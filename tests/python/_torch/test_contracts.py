"""What ottava._torch takes for granted of PyTorch's private APIs. A new torch fails here first."""

import inspect

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from ottava._torch import autograd, compiler, dispatch, modules, optimizers, patches, tensors
from ottava._torch.subclass import Geometry, InterceptingTensor, WrapperTensor, intercepts_operators

aten = torch.ops.aten


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func.overloadpacket)
        return func(*args, **kwargs or {})


class Named(WrapperTensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.tensor(len(str(func)))


def test_a_wrapper_has_a_shape_and_no_memory():
    cpu = torch.device("cpu")
    wrapper = Named.blank(Geometry((2, 3), (1, 2), 4), torch.bfloat16, cpu)
    assert (*Geometry.of(wrapper), wrapper.dtype) == ((2, 3), (1, 2), 4, torch.bfloat16)
    assert wrapper.neg() == len("aten.neg.default")
    with pytest.raises(RuntimeError):
        wrapper.data_ptr()
    with pytest.raises(RuntimeError, match="no memory for another tensor"):
        torch.ones(1).data = wrapper
    other = Named.blank(Geometry((5,)), torch.float32, cpu)
    assert not torch._C._is_alias_of(other, wrapper)
    other.mark_as_view_of(wrapper)
    assert torch._C._is_alias_of(other, wrapper)
    wrapper.take_geometry_of(other)
    assert (wrapper.shape, wrapper.dtype) == ((5,), torch.float32)


def test_subclasses_that_intercept():
    class Doubled(InterceptingTensor):
        @staticmethod
        def intercept(func, args, kwargs):
            return 2 * func(*args, **kwargs)

    assert torch.ones(3).as_subclass(Doubled).sum() == 6
    assert intercepts_operators(Named)
    assert intercepts_operators(Doubled)
    assert not intercepts_operators(type("Marked", (nn.Parameter,), {}))


def test_references_to_memory_are_counted():
    """Were this wrong, a write through a state dict would leave a cached weight stale."""
    x = torch.ones(8)
    assert not tensors.shares_memory(x)
    for alias in (torch.Tensor.detach, lambda t: t[2:], lambda t: t.data, torch.Tensor.numpy):
        held = alias(x)
        assert tensors.shares_memory(x)
        del held
        assert not tensors.shares_memory(x)
    assert tensors.shares_memory(torch.ones(8).share_memory_())


def test_views_versions_and_lists():
    x, found = torch.ones(4), torch.zeros(())
    version = tensors.version_of(x)
    assert tensors.view_base(x[1:]) is tensors.view_base(x) is x
    tensors.foreach_add_([x], 1)
    assert tensors.version_of(x) > version
    tensors.unscale_([x], found, torch.tensor(0.25))
    tensors.foreach_copy_([found], [x[0]])
    assert found == 0.5


def test_jagged_rows():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    assert tensors.jagged_axis(jagged) == 1
    other = tensors.with_same_rows(jagged, 2 * jagged.values())
    assert (other + jagged).values().sum() == 27


def test_swapped_contents_keep_the_hooks():
    parameter, calls = nn.Parameter(torch.ones(2)), []
    parameter.register_hook(lambda _: calls.append("before"))
    parameter.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    assert len(tensors.gradient_hooks(parameter)) == 1
    assert tensors.gradient_node(parameter) is None
    loss = parameter.sum()
    assert tensors.gradient_node(parameter) is loss.grad_fn.next_functions[0][0]
    tensors.swap_contents(parameter, nn.Parameter(torch.zeros(3)), {"note": 1})
    parameter.sum().backward()
    assert (parameter.tolist(), parameter.note, calls) == ([0, 0, 0], 1, ["before", "after"])


def test_what_autograd_is_doing():
    x, events = torch.ones(1, requires_grad=True), []
    with torch.no_grad():
        assert not autograd.needs_autograd()
        with forward_ad.dual_level():
            assert autograd.needs_autograd()
            assert autograd.wants_derivative(forward_ad.make_dual(x.detach(), x.detach()))
    with pytest.raises(RuntimeError, match="torch.func"):
        torch.func.grad(lambda y: autograd.needs_autograd())(x)

    def hook(_):
        autograd.after_backward(lambda: events.append("ended"))
        events.append(autograd.is_in_backward())

    x.register_hook(hook)
    x.sum().backward()
    assert events == [True, "ended"]
    assert not autograd.is_in_backward()


def test_applying_a_function_without_its_python_wrapper():
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, factor: factor * x)
        backward = staticmethod(lambda ctx, gradient: (7 * gradient, None))

    x = torch.ones((), requires_grad=True)
    y = autograd.apply(Tripled, x, 3)
    assert (y, *torch.autograd.grad(y, x)) == (3, 7)


def test_saved_tensor_hooks_can_be_replaced():
    x, hooks = torch.ones(1, requires_grad=True), (torch.Tensor.detach, torch.Tensor.clone)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert autograd.saved_tensor_hooks() == hooks
        autograd.replace_saved_tensor_hooks(lambda _: None, lambda _: torch.full((1,), 5.0))
        x.square().backward()
    assert x.grad == 10
    assert autograd.saved_tensor_hooks() is None


def test_the_compilers_marks():
    @compiler.constant_when_compiled
    def size():
        return torch.ones(3).nonzero().tolist()[-1][0]  # which no graph can hold

    @compiler.never_compiled
    def is_compiling():
        return torch.compiler.is_compiling()

    def whole(x):
        return x * size() + compiler.is_exporting()

    assert torch.compile(whole, backend="eager", fullgraph=True)(torch.ones(())) == 2
    assert torch.compile(lambda x: x + is_compiling(), backend="eager")(torch.ones(())) == 1


def test_what_schemas_tell():
    x, y = torch.ones(1), torch.ones(1)
    assert dispatch.written_tensors(aten.add.out, (x, x), {"out": y})[0] is y
    assert dispatch.argument_names(aten.neg.out) == ["self", "out"]
    assert dispatch.is_mutating(aten.neg_.default)
    assert not dispatch.is_mutating(aten.neg.default)
    assert dispatch.is_composite(aten.reshape.default)
    assert not dispatch.is_composite(aten.view.default)
    assert dispatch.is_separable(dispatch.foreach("add_").List)
    assert not dispatch.is_separable(dispatch.foreach("addcmul_").Tensor)
    assert "linear_forward" in dispatch.operators_in("ottava")
    assert not any(
        packet.overloads() == [] for packet in (*dispatch.UNMARKED_VIEWS, dispatch.PIN_MEMORY)
    )


def test_modes_and_the_operators_that_reach_them():
    x = torch.ones(1)
    with Seen() as seen:
        assert dispatch.is_in_a_mode()
        with dispatch.outside_modes():
            assert not dispatch.is_in_a_mode()
        x.half()
        tensors.unscale_([x], x[0] * 0, x[0])
    assert {dispatch.TO_COPY, dispatch.UNSCALE.overloadpacket} <= set(seen.operators)
    assert dispatch.tree_leaves(dispatch.tree_map_only(int, str, {0: [1, (2.0,)]})) == ["1", 2.0]


def test_an_operator_can_be_wrapped_for_a_while():
    packet = torch.ops.ottava.fixed_sizes
    sizes, undo = packet(), patches.wrap_operator(packet, lambda run: lambda: [run()])
    assert packet() == packet.default() == [sizes]
    undo()
    assert packet() == packet.default() == sizes


def test_a_modules_hooks_and_tables():
    layer = nn.Linear(1, 1)

    def hook(*_):
        return None

    assert modules.own_parameters(layer)["weight"] is layer.weight
    for register in ("forward_pre_hook", "load_state_dict_pre_hook", "state_dict_post_hook"):
        assert not modules.has_hook(layer, hook)
        with getattr(layer, f"register_{register}")(hook):
            assert modules.has_hook(layer, hook)
    for register in ("forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        assert not modules.has_other_hooks(layer)
        assert not modules.has_global_hooks()
        with getattr(layer, f"register_{register}")(hook):
            assert modules.has_other_hooks(layer)
        with getattr(nn.modules.module, f"register_module_{register}")(hook):
            assert modules.has_global_hooks()
    layer.register_forward_hook(hook)
    assert list(modules.forward_hooks(layer)) == [hook]


def test_the_private_methods_that_a_layer_overrides():
    calls = []

    class Layer(nn.Linear):
        def _apply(self, fn, recurse=True):
            calls.append("moved")
            return super()._apply(fn, recurse)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            modules.saved_metadata(destination, prefix)["note"] = "saved"

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, others, errors):
            calls.append(metadata["note"])

    model = nn.Sequential(Layer(1, 1)).half()
    model.load_state_dict(model.state_dict())
    assert modules.apply_by_class(model[0], torch.Tensor.float, True).weight.dtype == torch.float32
    assert calls == ["moved", "saved", "moved"]


def test_an_optimizers_tables():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    for call in ("state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{call}_{when}_hook")(print)
            assert list(optimizers.state_dict_hooks(optimizer, when, call)) == [print]
    assert optimizers.inner_optimizer(optimizer) is optimizer
    optimizers.allow_foreach(Named)
    assert Named in inspect.getmodule(torch.optim.Optimizer)._foreach_supported_types
