import pytest


@pytest.fixture(params=["cached", "packed"])
def mode(request):
    return request.param
