"""The cases for samplers, adapters and embeddings pass a sound device and catch a faulty one."""

from dataclasses import replace

import pytest

from tests.support import sdk
from tests.support.devices import make_spec, opened
from vllm_neuron.checks.conformance import embeddings
from vllm_neuron.checks.conformance.adapters import adapters_in_one_batch
from vllm_neuron.checks.conformance.checker import Checker, MismatchError
from vllm_neuron.checks.conformance.sampler import sampled_distribution
from vllm_neuron.device.spec import Lora
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.sampling.types import GREEDY, ExactSampling


class Faulty:
    """A device that misreads each row as ``misread`` says."""

    def __init__(self, device, misread):
        self.capabilities, self.set_adapter = device.capabilities, device.set_adapter
        self.submit = lambda rows: device.submit([misread(row) for row in rows])


def at_temperature(temperature):
    def misread(row):
        if isinstance(row.sampling, ExactSampling):
            return replace(row, sampling=row.sampling._replace(temperature=temperature))
        sampling = row.sampling._replace(temperature=temperature) if temperature else GREEDY
        return replace(row, sampling=sampling)

    return misread


def assert_judges_samplers(spec, model):
    with opened(spec) as device:
        checker = Checker(device, spec, model.hf)
        sampled_distribution(checker)
        assert checker.compared > 500
        for temperature in 0, 1:
            faulty = Faulty(device, at_temperature(temperature))
            with pytest.raises(MismatchError, match="At temperature"):
                sampled_distribution(Checker(faulty, spec, model.hf))


def test_the_librarys_sampler_in_bfloat16(llama):
    sizes = {"max_len": 32, "slots": 16, "dtype": "bfloat16", "sampling": "device"}
    assert_judges_samplers(make_spec(sdk.FRAMEWORK, llama, **sizes), llama)


@pytest.mark.slow
def test_the_static_graphs_draw(llama):
    sdk.require_model_builder()
    spec = make_spec(STATIC, llama, max_len=32, slots=16, dtype="bfloat16", cpu=False)
    assert_judges_samplers(spec, llama)


@pytest.mark.parametrize(("slots", "dtype"), [(1, "float32"), (4, "bfloat16")])
def test_adapters(llama, slots, dtype):
    spec = make_spec(STATIC, llama, max_len=32, slots=slots, dtype=dtype, lora=Lora(1, 8))
    with opened(spec) as device:
        adapters_in_one_batch(Checker(device, spec, llama.hf))
        ignoring = Faulty(device, lambda row: replace(row, adapter=None))
        confusing = Faulty(device, lambda row: replace(row, adapter=row.adapter and 0))
        stale, written = Faulty(device, lambda row: row), set()

        def write_once(index, path):
            if index not in written:
                device.set_adapter(index, path)
            written.add(index)

        stale.set_adapter = write_once
        for faulty in ignoring, confusing, stale:
            with pytest.raises(MismatchError, match="adapter"):
                adapters_in_one_batch(Checker(faulty, spec, llama.hf))


@pytest.mark.parametrize("case", embeddings.CASES)
@pytest.mark.parametrize(("method", "other"), [("mean", "last"), ("last", "cls"), ("cls", "mean")])
def test_embeddings(llama, case, method, other):
    spec = make_spec(STATIC, llama, max_len=40)
    spec, wrong = (replace(spec, model=replace(spec.model, pooling=n)) for n in (method, other))
    with opened(spec) as device:
        case(Checker(device, spec, llama.hf.model))
        with pytest.raises(MismatchError, match="standard deviations"):
            case(Checker(device, wrong, llama.hf.model))
