"""NNsight's own VLLM class, against PyTorch hooks on the Hugging Face model."""

import os
import pickle
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support import sdk
from tests.support.engines import Request, configure, engine, params, variables
from tests.support.models import prompt

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="NNsight needs the V1 engine")
GREEDY = {"temperature": 0, "ignore_eos": True}


@contextmanager
def traced(model, where, **arguments):
    from nnsight.modeling.vllm import VLLM

    with mock.patch.dict(os.environ, variables(where)):
        running = VLLM(model.path, dtype="float32", max_num_seqs=4, dispatch=True, **arguments)
    yield running
    running.vllm_entrypoint.collective_rpc("shutdown")


@pytest.fixture(scope="module")
def model(llama):
    with traced(llama, "cpu") as running:
        yield running


@contextmanager
def hooked(module, function):
    with module.register_forward_hook(lambda _, inputs, output: function(inputs, output)):
        yield


def seen(llama, module, tokens):
    """The module's first input and its output, [tokens, ...]."""
    found = []
    with hooked(module, lambda inputs, output: found.extend([inputs[0][0], output[0]])):
        llama.logits(tokens)
    return found


def close(ours, reference):
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [1, 21, 600])
def test_reading(model, llama, length):
    given = prompt(length)
    with model.trace(given, max_tokens=1, **GREEDY):
        before = model.model.layers[1].mlp.input.save()
        after = model.model.layers[1].mlp.output.save()
        logits = model.logits.save()
        sample = model.samples.save()
    close([before, after], seen(llama, llama.hf.model.layers[1].mlp, given))
    close(logits, llama.logits(given)[-1:])
    assert sample.tolist() == [llama.greedy(given, 1)]


def test_edits_equal_hooks_and_stay_in_their_own_invoke(model, llama):
    import nnsight

    prompts, layer = [prompt(5), prompt(19), prompt(8)], llama.hf.model.layers[0]
    with model.trace(max_tokens=4, **GREEDY) as tracer:
        with tracer.invoke(prompts[0]):
            doubled = nnsight.save([])
            for _ in tracer.iter[:4]:
                model.model.layers[0].mlp.output = model.model.layers[0].mlp.output * 2
                doubled.append(model.logits)
        with tracer.invoke(prompts[1]):
            plain = nnsight.save([])
            for _ in tracer.all():
                plain.append(model.logits)
        with tracer.invoke(prompts[2]):
            zeroed = nnsight.save([])
            for _ in tracer.iter[:4]:
                model.model.layers[0].mlp.input[:, :9] = 0
                zeroed.append(model.logits)

    def reference(given):
        return llama.logits(given + llama.greedy(given, 3))[len(given) - 1 :]

    close(torch.cat(plain), reference(prompts[1]))
    with hooked(layer.mlp, lambda _, output: output * 2):
        close(torch.cat(doubled), reference(prompts[0]))
    with hooked(layer.post_attention_layernorm, lambda _, output: output * (torch.arange(64) > 8)):
        close(torch.cat(zeroed), reference(prompts[2]))


def test_setting_an_input_and_skipping_a_module(model, llama):
    given, layers = prompt(7), llama.hf.model.layers
    with model.trace(given, max_tokens=1, **GREEDY):
        model.model.layers[0].mlp.skip(model.model.layers[0].mlp.input)
        model.model.norm.input = model.model.norm.input + 1
        logits = model.logits.save()
    with (
        hooked(layers[0].mlp, lambda inputs, _: inputs[0]),
        hooked(layers[1], lambda _, output: output + 1),
    ):
        close(logits, llama.logits(given)[-1:])


def steer(model, llama):
    given = prompt(6)
    with model.trace(given, max_tokens=5, **GREEDY) as tracer:
        for step in tracer.iter[1:3]:
            if step == 1:
                model.logits[:, 77] = 1000
            else:
                model.samples = torch.tensor([[99]])
        result = tracer.result.save()
    start = [*llama.greedy(given, 1), 77, 99]
    assert list(result.outputs[0].token_ids) == start + llama.greedy(given + start, 2)


def test_logits_and_samples_are_set(model, llama):
    steer(model, llama)


def test_an_error_in_a_block_reaches_its_caller_alone(model, llama):
    with pytest.raises(Exception, match=r"IndexError|out of bounds"), model.trace(prompt(3)):
        model.model.layers[0].output[99].save()
    with pytest.raises(Exception, match="A sample must be"), model.trace(prompt(3)):
        model.samples[:] = 9999
    steer(model, llama)


@pytest.mark.parametrize("where", ["neuron", "static"])
def test_on_compiled_graphs(llama, where):
    captures = where == "static"
    taps = ["model.layers.*.mlp.output", "model.layers.0.self_attn.output", "model.layers.0.output"]
    if not captures:
        with (
            pytest.raises(ValueError, match="captures no module's output"),
            traced(llama, where, taps=taps),
        ):
            pass
    with traced(llama, where, max_model_len=200, taps=taps * captures) as model:
        steer(model, llama)
        with pytest.raises(Exception, match="not among the taps"), model.trace(prompt(3)):
            model.model.norm.output.save()
        if captures:
            read_and_fail_to_write(model, llama)


def read_and_fail_to_write(model, llama):
    import nnsight

    given = prompt(150)
    with model.trace(max_tokens=3, **GREEDY) as tracer:
        with tracer.invoke(prompt(4)):
            model.logits.save()
        with tracer.invoke(given):
            read = nnsight.save([])
            for _ in tracer.iter[:3]:
                read.append(model.model.layers[1].mlp.output)
    close(
        torch.cat(read),
        seen(llama, llama.hf.model.layers[1].mlp, given + llama.greedy(given, 2))[1],
    )
    with model.trace(prompt(9), max_tokens=1):
        attended = model.model.layers[0].self_attn.output.save()
        passed = model.model.layers[0].output.save()
    first = llama.hf.model.layers[0]
    close(attended, seen(llama, first.self_attn.o_proj, prompt(9))[1])
    close(passed, seen(llama, llama.hf.model.layers[1].input_layernorm, prompt(9))[0])
    with pytest.raises(Exception, match="cannot be set"), model.trace(prompt(3)):
        model.model.layers[0].mlp.output[:] = 0
    with pytest.raises(Exception, match="cannot be set"), model.trace(prompt(3)):
        model.model.layers[0].mlp.output = torch.zeros(3, 64)


class Touch:
    """Leaves a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_only_an_engine_that_nnsight_started_unpickles(model, llama, tmp_path):
    carried = {"nnsight_mediator": pickle.dumps(Touch(tmp_path / "ran"))}
    forged = {"neuron_traces": True}
    with (
        engine(llama, additional_config=forged) as running,
        pytest.raises(Exception, match="runs no NNsight"),
    ):
        running.run(Request(prompt(3), params(extra_args=carried)))
    assert not (tmp_path / "ran").exists()
    for worker in model._WORKER_CLS, "vllm_neuron.integrations.nnsight.worker.TracingWorker":
        with pytest.raises(ValueError, match="only NNsight may start it"):
            configure(llama, worker_cls=worker, additional_config=forged)
    model.generate({"prompt_token_ids": prompt(3)}, max_tokens=1, extra_args=carried)
    assert (tmp_path / "ran").exists()


def test_traces_that_share_a_pass_with_nan_never_get_each_others_logits(model, llama):
    import nnsight

    prompts = [prompt(5), prompt(8)]
    with model.trace(max_tokens=3, **GREEDY) as tracer:
        with tracer.invoke(prompts[0]):
            for step in tracer.iter[:3]:
                model.model.layers[0].mlp.output[:] *= float("nan") if step == 1 else 1
        with tracer.invoke(prompts[1]):
            logits = nnsight.save([])
            for _ in tracer.iter[:3]:
                logits.append(model.logits.clone())
    tokens = prompts[1] + llama.greedy(prompts[1], 2)
    close(torch.cat(logits), llama.logits(tokens)[7 : 7 + len(logits)])
