import pytest

from tests.support import sdk
from tests.support.engines import PAGED, SLOT_CACHE, engine
from vllm_neuron.frameworks.registry import TNX

BUILDS = {
    "cpu-slots": ("cpu", SLOT_CACHE),
    "cpu-paged": ("cpu", PAGED),
    "neuron-slots-tp2": ("neuron", SLOT_CACHE | {"tensor_parallel_size": 2}),
    "neuron-paged": ("neuron", PAGED),
    "static-paged": ("static", PAGED),
}
# The tests of options in which a slot cache takes a path of its own.
OPTIONS_ON_SLOTS = (
    "test_penalties",
    "test_a_seed_gives_the_same_tokens_in_any_batch",
    "test_prompt_logprobs_beside_a_running_request",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the other tests of options as slow on slot caches, unless there is no other cache."""
    for item in items:
        is_on_slots = item.path.name == "test_options.py" and "-slots" in item.name
        if is_on_slots and item.originalname not in OPTIONS_ON_SLOTS and sdk.FRAMEWORK != TNX:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", params=BUILDS)
def shared(request, llama):
    """One engine of each kind serves every test that needs no setting of its own."""
    where, arguments = BUILDS[request.param]
    with engine(llama, where, **arguments) as running:
        yield running


@pytest.fixture(params=["cpu", "neuron"], scope="module")
def where(request):
    return request.param
