"""Takes the steps of NxD's first ModelBuilder, through the names that it calls them by."""

from __future__ import annotations

import copy
import functools
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import compile_hooks
import machine
import neff_cache

from nxdi_on_cpu import layout, protos
from nxdi_on_cpu.program import Program, shapes_of
from nxdi_on_cpu.runtime import Runtime
from nxdi_on_cpu.wrong import PREFILL


class _Graph(NamedTuple):
    tag: str
    bucket: int
    is_priority: bool
    folder: Path
    traced: Any

    def arguments(self) -> dict[str, Any]:
        return {
            "module_bytes": self.traced.hlo_module.SerializeToString(),
            "compiler_flags": f"--logfile={self.folder / 'log-neuron-cc.txt'}",
            "work_dir": self.folder,
        }


def neuron_xla_compile(
    module_bytes: bytes,
    compiler_flags: str,
    *,
    work_dir: Path,
    retry_failed_compilation: bool,
    use_cache: bool = True,
    **_: Any,
) -> bytes:
    machine.require_program("neuronx-cc")
    hlo = pickle.loads(module_bytes)
    if "changes_layout" in vars(hlo):  # The tests that count graphs or crash them leave this out.
        return module_bytes
    if "static" in hlo.traits:
        compile_hooks.started()
    run = functools.partial(compile_hooks.compile_graph, work_dir, hlo.traits)
    if use_cache:
        neff_cache.compile_once(module_bytes, compiler_flags, retry_failed_compilation, run)
    else:
        run()
    return module_bytes


def neuron_xla_wlo_compile(*args: Any, **kwargs: Any) -> tuple[bytes, bytes | None]:
    hlo = pickle.loads(neuron_xla_compile(*args, **kwargs))
    stub = layout.choose(hlo)
    return hlo.SerializeToString(), stub and stub.SerializeToString()


def trace(builder: Any, initialize_model_weights: bool = False, **_: Any) -> Program:
    from neuronx_distributed.trace import model_builder

    if initialize_model_weights:
        raise NotImplementedError("Only NxDI's compile-then-load sequence is supported")
    compile_hooks.started()
    shutil.rmtree(builder.compiler_workdir, ignore_errors=True)
    program = _program(builder)
    runtime = Runtime(program)
    graphs = list(_traced(builder, runtime))
    first, last = graphs[0].tag, graphs[-1].tag
    if runtime.output_counts[first] != runtime.output_counts[last]:
        raise RuntimeError(f"NxD traces a call of {last}, and packs its outputs as {first}'s")
    priority = [graph for graph in graphs if graph.is_priority]
    rest = [graph for graph in graphs if not graph.is_priority]
    if len(priority) > 1:
        tags = " and ".join(graph.tag for graph in priority)
        raise RuntimeError(f"{tags} would each choose a layout for the weights")
    for graph in priority:
        weights = runtime.parameters(graph.tag), runtime.parameters(last)
        program.relaid = _relaid(builder, *weights, model_builder)
        builder._mark_weight_in_priority_hlo(
            graph.traced.weight_name_to_idx.keys() - program.relaid
        )
        _, stub = model_builder.neuron_xla_wlo_compile(
            **graph.arguments(), retry_failed_compilation=False
        )
        graph.folder.mkdir(parents=True, exist_ok=True)
        if stub:
            (graph.folder / model_builder.WRAPPED_NEFF_FILE).write_bytes(stub)
        neff = SimpleNamespace(neff_filename=str(graph.folder / model_builder.NEFF_FILE))
        builder.model_collection[graph.tag].neff_artifact_collection = {graph.bucket: neff}
    builder._add_layout_optimization_to_remaining_hlo()

    def compile_one(tag: str, bucket: int, **arguments: Any) -> bytes:
        return model_builder.neuron_xla_compile(**arguments, retry_failed_compilation=False)

    # As in NxD, the pool has no limit of its own and goes on after a failure.
    futures = model_builder.concurrent.futures
    pool = futures.ThreadPoolExecutor()
    jobs = [pool.submit(compile_one, each.tag, each.bucket, **each.arguments()) for each in rest]
    for job in futures.as_completed(jobs):
        hlo = pickle.loads(job.result())
        # NxDI's modules run eagerly, so they could not show this fault in their results.
        if hlo.rewrites != dict.fromkeys(program.relaid.intersection(hlo.weights), 1):
            raise RuntimeError("A graph would read the weights in another layout than they have")
    return program


def _program(builder: Any) -> Program:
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
        target=machine.platform_target(),
    )
    for tag, entry in builder.model_collection.items():
        program.recipes[tag] = copy.copy(entry.model_instance)
        program.recipes[tag].module = program.recipes[tag].input_output_aliases = None
        for bucket, example in enumerate(entry.example_inputs):
            program.routes[shapes_of(example)] = tag, bucket, [t.dtype for t in example]
    return program


def _traced(builder: Any, runtime: Runtime) -> Iterator[_Graph]:
    for tag, entry in builder.model_collection.items():
        config = entry.model_instance.config.neuron_config
        sampler = config.on_device_sampling_config
        entry.hlo_artifact_collection = []
        for bucket, example in enumerate(entry.example_inputs):
            traits = {
                "nxdi": True,
                "paged": tag == PREFILL and config.is_block_kv_layout,
                "kernel": "attention" in runtime.trace(tag, bucket, example),
                "exact": hasattr(runtime.module(tag), "exact_sampler"),
                "sampler": tag != PREFILL and sampler and (sampler.dynamic or sampler.do_sample),
            }
            traced = protos.graph(runtime.parameters(tag), filter(traits.get, traits))
            entry.hlo_artifact_collection.append(traced)
            folder = Path(builder.compiler_workdir, tag, f"_tp0_bk{bucket}").absolute()
            yield _Graph(tag, bucket, bucket == entry.priority_model_idx, folder, traced)


def _relaid(
    builder: Any, parameters: dict[str, Any], of_last: dict[str, Any], library: Any
) -> frozenset[str]:
    """The weights that the compiler may lay out anew.

    SDK 2.25 exempts names. Later ones take patterns, and match them in the last graph alone.
    """
    exempt = builder.weights_to_skip_layout_optimization
    if match := getattr(library, "_check_weight_name_regex", None):
        exempt = match(exempt, of_last)
    return frozenset(
        name for name, each in parameters.items() if each.dim() > 1 and name not in exempt
    )
