import logging
import os
import sys
import tempfile

import pytest

from tests.support import sdk

sdk.activate()
for name in [name for name in os.environ if name.startswith("VLLM_NEURON_")]:
    del os.environ[name]
# vLLM picks its platform once, at import. Each engine then sets its own framework.
os.environ["VLLM_NEURON_CPU_MODE"] = "1"
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
_cache = tempfile.TemporaryDirectory(prefix="vllm-neuron-tests-")
os.environ["VLLM_CACHE_ROOT"] = sdk.fresh_cache(_cache.name)
os.environ["VLLM_RPC_BASE_PATH"] = tempfile.gettempdir()


@pytest.fixture(autouse=True)
def repeatable():
    """A test draws the same numbers in every run, whichever tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    if engines := sys.modules.get("tests.support.engines"):
        for each in engines.RUNNING:
            each.reseed()
    yield
    # vLLM 0.9.2 sets this when it chooses V0. Later engines and servers would then have no seed.
    os.environ.pop("VLLM_USE_V1", None)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.models import Models

    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def llama(models):
    return models.get("llama")


@pytest.fixture(scope="session")
def adapters(llama):
    """Of different ranks, scales and target modules."""
    return [
        llama.with_adapter("a", 1, r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"]),
        llama.with_adapter("b", 2, r=8, lora_alpha=2, use_rslora=True, target_modules="all-linear"),
        llama.with_adapter(
            "c", 3, r=4, target_modules=["k_proj", "down_proj"], rank_pattern={"k_proj": 3},
            alpha_pattern={"down_proj": 2},
        ),
    ]  # fmt: skip


@pytest.fixture
def log(caplog):
    """Our logger stops at vLLM's, short of pytest's handler."""
    logger = logging.getLogger("vllm_neuron")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "vllm_neuron"):
        yield caplog
    logger.removeHandler(caplog.handler)
