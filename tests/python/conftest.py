import os

import pytest
import torch

import ottava

os.environ["HF_HUB_OFFLINE"] = "1"  # importing peft may otherwise fetch a kernel


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=ottava.RECIPES)
def recipe(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
