"""Ctrl-C, and any other exception from outside, at each line of a step."""

import copy
import itertools
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ottava
from ottava.optim import AdamW
from reference import assert_identical

SOURCE = str(Path(ottava.optim.__file__).parent)


def prepared(device, steps):
    torch.manual_seed(0)
    parameters = [
        nn.Parameter(torch.randn(shape, device=device).bfloat16()) for shape in (5, (3, 4))
    ]
    optimizer = AdamW([{"params": [parameter]} for parameter in parameters], 0.1)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def outcome(optimizer):
    """For each parameter, its step count and all that a step changes."""
    states = copy.deepcopy(optimizer.state_dict()["state"])
    found = [states.get(index, {"step": 0}) for index in range(2)]
    return [
        (int(state["step"]), (group["params"][0], state if state["step"] else {}))
        for group, state in zip(optimizer.param_groups, found, strict=True)
    ]


def interrupt_at(line, optimizer, interrupt):
    """Whether the step had that many lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and next(lines) == line:
            interrupt()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch.enable_grad():
            optimizer.step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert next(lines) <= line, "the interrupt was swallowed"
    return False


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def exception():
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def _default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("interrupt", [ctrl_c, exception])
@pytest.mark.parametrize(("steps", "stride"), [(0, 5), (1, 1)])
def test_an_interrupted_step_leaves_a_sound_optimizer(device, interrupt, steps, stride):
    expected = [outcome(prepared(device, count)) for count in range(steps + 3)]
    for line in itertools.count(0, stride):
        optimizer = prepared(device, steps)
        if not interrupt_at(line, optimizer, interrupt):
            break
        optimizer.step()
        found = outcome(optimizer)
        for index, (count, tensors) in enumerate(found):
            assert_identical(tensors, expected[count][index][1])
        if interrupt is ctrl_c:
            assert found[0][0] == found[1][0]
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert line > 50
