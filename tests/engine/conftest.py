import pytest

from tests.support.engines import PAGED, SLOT_CACHE, engine

BUILDS = {
    "cpu-slots": ("cpu", SLOT_CACHE),
    "cpu-paged": ("cpu", PAGED),
    "neuron-slots-tp2": ("neuron", SLOT_CACHE | {"tensor_parallel_size": 2}),
    "neuron-paged": ("neuron", PAGED),
    "static-paged": ("static", PAGED),
}


@pytest.fixture(scope="session", params=BUILDS)
def shared(request, llama):
    """One engine of each kind serves every test that needs no setting of its own."""
    where, arguments = BUILDS[request.param]
    with engine(llama, where, **arguments) as running:
        yield running


@pytest.fixture(params=["cpu", "neuron"], scope="module")
def where(request):
    return request.param
