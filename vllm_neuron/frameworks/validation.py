"""Refuses a checkpoint that a framework would misread, before anything is compiled.

AWS's libraries drop the tensors that they do not know, and cast the others to the model's type, so
a checkpoint that does not fit its config.json would load and answer nonsense. This module needs no
Neuron library, and runs in vLLM's process.
"""

from __future__ import annotations

from pathlib import Path

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.model import peft


def audit(spec: Spec, will_load: bool = True) -> None:
    """Checks the weights of the target, of its draft model and of its preloaded adapters.

    All of them must be in local folders by now. Compiling alone needs no weights, so a folder may
    lack them unless ``will_load`` is set.
    """
    framework = frameworks.get(spec.framework)
    # A build by one of AWS's backends may hold its weights itself.
    must_exist = will_load and not spec.adopted
    if not spec.model.is_random:
        framework.check_weights(spec.target, must_exist, eagle_method=None)
    if spec.speculation and spec.has_draft_model:
        method = spec.speculation.method if spec.is_eagle else None
        framework.check_weights(spec.for_draft(), must_exist, method)
    for path in spec.preloaded_adapters.values():
        if spec.lora and Path(path).is_dir():
            layers = peft.adaptable(spec.model, spec.lora_modules)
            peft.read_adapter(path, layers, *spec.lora.max_ranks)
