"""Ctrl-C, wherever it falls, leaves a model that runs as its stored weights say."""

import copy
import itertools
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import ottava
from reference import assert_identical, error

PACKAGE = str(Path(ottava.__file__).parent)


def interrupted(action, line):
    """Sends Ctrl-C before ottava's `line`th new line. False if it has fewer."""
    visited = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            visited.add((frame.f_code.co_filename, frame.f_lineno))
            if len(visited) > line:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        return trace

    previous = sys.gettrace()
    try:
        # An interrupt on the way out of torch's own context managers would leave their modes on.
        with torch.inference_mode(False), torch.enable_grad():
            sys.settrace(trace)
            action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return len(visited) > line


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_in_convert(device, mode, recipe):
    plain = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device)
    x = torch.randn(4, 16, device=device)
    expected = ottava.convert(copy.deepcopy(plain), recipe, weights=mode)(x)
    for line in itertools.count():
        model = copy.deepcopy(plain)
        if not interrupted(lambda: ottava.convert(model, recipe, weights=mode), line):  # noqa: B023
            break
        assert error(model(x), plain(x)) < 0.1
        assert_identical(ottava.convert(model, recipe, weights=mode)(x), expected)
    assert line > 100


WRITES = {
    "our step": lambda model: ottava.optim.AdamW(model.parameters(), 0.1).step,
    "torch's step": lambda model: torch.optim.AdamW(model.parameters(), 0.1).step,
    "load": lambda model: lambda: model.load_state_dict({"weight": model.weight.grad}),
    "data =": lambda model: lambda: setattr(model.weight, "data", model.weight.grad.clone()),
    "to": lambda model: model.bfloat16,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("write", WRITES)
def test_in_a_write(device, mode, write):
    start = ottava.convert(nn.Linear(16, 16, False, device), "rowwise", weights=mode)
    gradient = torch.randn_like(start.weight)
    for line in itertools.count():
        model = copy.deepcopy(start)
        model(gradient)
        model.weight.grad = gradient.clone()
        if not interrupted(WRITES[write](model), line):
            break
        stored = model.state_dict()["weight"].clone()
        seen = model(torch.eye(16, device=device, dtype=model.weight.dtype)).T
        assert error(seen, stored) < 0.04
        assert min(error(stored, t) for t in (start.weight, gradient)) < 0.01 or "step" in write
    assert line > 10
