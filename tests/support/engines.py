"""Real vLLM engines in this process, driven step by step."""

import gc
import itertools
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from prometheus_client import REGISTRY
from vllm import LLM, EngineArgs, SamplingParams

from tests.support import sdk
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.settings.resolve import spec_of

SLOT_CACHE = {"enable_prefix_caching": False}
PAGED = {"enable_prefix_caching": True, "enable_chunked_prefill": True, "block_size": 16}
_ids = itertools.count()
RUNNING = []


def variables(where):
    """``where`` is "cpu"; "neuron" or "child" for this run's AWS library; "static" for NxD."""
    if where == "cpu":
        return {"VLLM_NEURON_CPU_MODE": "1"}
    sdk.require_model_builder(in_process=False) if where == "static" else sdk.require()
    framework = STATIC if where == "static" else sdk.FRAMEWORK
    chosen = {"VLLM_NEURON_CPU_MODE": "0", "VLLM_NEURON_FRAMEWORK": framework}
    if where == "child" or sdk.IN_CHILD:
        chosen["VLLM_NEURON_PYTHON"] = sdk.child_python()
    return chosen


def only_on(framework, where):
    if where != "cpu":
        sdk.require(framework)


def configure(model, where="cpu", env=None, **arguments):
    """The resolved VllmConfig, with no engine."""
    with mock.patch.dict(os.environ, variables(where) | (env or {})):
        return EngineArgs(model=model.path, **arguments).create_engine_config()


@contextmanager
def engine(model, where="cpu", env=None, **arguments):
    if arguments.get("enable_prefix_caching"):
        only_on(NXDI, where)
    arguments = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 4, "seed": 0} | arguments
    with mock.patch.dict(os.environ, variables(where) | (env or {})):
        running = Engine(LLM(model.path, disable_log_stats=False, **arguments), model)
    RUNNING.append(running)
    try:
        yield running
    finally:
        RUNNING.remove(running)
        running.worker.model_runner.close()
        del running.llm
        gc.collect()


def metric(name, **labels):
    """The sum of this process's series that have the name and the labels."""
    samples = (each for family in REGISTRY.collect() for each in family.samples)
    return sum(
        each.value
        for each in samples
        if each.name == name and labels.items() <= each.labels.items()
    )


def params(max_tokens=8, **options):
    defaults = {"temperature": 0, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **(defaults | options))


@dataclass
class Request:
    prompt: list
    params: SamplingParams = field(default_factory=params)
    arrives: int = 0
    aborts: int | None = None
    extra: dict = field(default_factory=dict)
    id: str = field(default_factory=lambda: f"request-{next(_ids)}")
    output: object = None
    finished_at: int | None = None
    steps: list = field(default_factory=list)  # The step at which each token came.

    @property
    def completion(self):
        return self.output.outputs[0]

    @property
    def tokens(self):
        return list(self.completion.token_ids)


class Engine:
    def __init__(self, llm, model):
        self.llm = llm
        self.model = model
        self.spec = spec_of(llm.llm_engine.vllm_config)
        (self.worker,) = llm.collective_rpc(lambda worker: worker)
        self.calls = []  # The rows of each device call.
        device = self.worker.model_runner.stepper.device
        submit = device.submit
        device.submit = lambda rows: (self.calls.append(rows), submit(rows))[1]

    @property
    def is_tnx(self):
        return self.spec.framework == TNX

    def reseed(self):
        """Makes what requests without a seed draw independent of the requests before them."""
        self.worker.model_runner.stepper._seeds.seed(0)

    def run(self, *requests):
        core, by_id = self.llm.llm_engine, {request.id: request for request in requests}
        self.calls.clear()
        # While another thread compiles a grammar, any number of empty steps may pass.
        deadline = time.monotonic() + 60
        for step in itertools.count():
            if step > 5000 and time.monotonic() > deadline:
                raise TimeoutError("The engine stalled.")
            for request in requests:
                if request.arrives == step:
                    prompt = {"prompt_token_ids": request.prompt}
                    core.add_request(request.id, prompt, request.params, **request.extra)
                if request.aborts == step:
                    core.abort_request([request.id])
            if core.has_unfinished_requests():
                for output in core.step():
                    request = by_id[output.request_id]
                    request.output = output
                    request.steps += [step] * (len(request.tokens) - len(request.steps))
                    request.finished_at = step if output.finished else None
            elif step >= max(request.arrives for request in requests):
                return requests

    def assert_greedy(self, *requests, model=None):
        for request in requests:
            count = min(request.params.max_tokens, self.spec.max_len - len(request.prompt))
            assert request.tokens == (model or self.model).greedy(request.prompt, count)

    @property
    def rows(self):
        return [row for call in self.calls for row in call]
