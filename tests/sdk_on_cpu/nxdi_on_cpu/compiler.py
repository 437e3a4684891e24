"""Records what NxD would compile."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import compile_hooks

from nxdi_on_cpu.program import Program, shapes_of
from nxdi_on_cpu.runtime import Runtime


def trace(builder: Any, initialize_model_weights: bool = False, **_: Any) -> Program:
    if initialize_model_weights:
        raise NotImplementedError("Only NxDI's compile-then-load sequence is supported")
    compile_hooks.started()
    program = Program(
        layout={
            "tensor_model_parallel_size": builder.tp_degree,
            "pipeline_model_parallel_size": builder.pp_degree,
            "expert_model_parallel_size": builder.ep_degree,
        },
        world_size=builder.world_size,
        extra_groups=builder.init_custom_process_group_fn,
        recipes={},
        routes={},
    )
    for tag, entry in builder.model_collection.items():
        program.recipes[tag] = copy.copy(entry.model_instance)
        program.recipes[tag].module = program.recipes[tag].input_output_aliases = None
        for bucket, example in enumerate(entry.example_inputs):
            folder = Path(builder.compiler_workdir, tag, f"_tp0_bk{bucket}")
            compile_hooks.compile_graph(folder, _traits(tag, entry.model_instance, example))
            program.routes[shapes_of(example)] = tag, bucket, [t.dtype for t in example]
    Runtime(program)  # Errors in building the modules belong to compile time.
    return program


def _traits(tag: str, recipe: Any, example: Any) -> set[str]:
    config, is_prefill = recipe.config.neuron_config, tag == "context_encoding_model"
    sampler = config.on_device_sampling_config
    least = 512 if config.attn_kernel_enabled else 4096
    has_kernel = config.attn_kernel_enabled is not False and example[0].shape[1] >= least
    traits = {
        "nxdi": True,
        "paged": is_prefill and config.is_block_kv_layout,
        "kernel": is_prefill and has_kernel,
        "sampler": not is_prefill and sampler and (sampler.dynamic or sampler.do_sample),
    }
    return {name for name, holds in traits.items() if holds}
