"""Talks to the half of vLLM's OffloadingConnector that is in the scheduler.

That half keeps the index of the host's blocks, and sends the worker jobs. The worker's half copies
between a GPU's addresses, so ours takes its place. It does a step's loads before it launches the
step, and answers for a save at once, so vLLM need never hold a block back for a copy.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole, offloading_connector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.outputs import KVConnectorOutput

from vllm_neuron.compat import versions

IS_OLDER = versions.RELEASE < (0, 17)


class Job(NamedTuple):
    request_id: str
    pairs: list[tuple[int, int]]  # Each is a block on the device, and one on the host.


class Transfer(NamedTuple):
    size: int  # In bytes.
    seconds: float


def configure(config: Any) -> None:
    """The worker calls this, before vLLM makes its cache groups and its scheduler."""
    if IS_OLDER:  # This connector takes only one cache group, which is what the Spec has.
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
    else:  # The next turn of a conversation has the answer in it, so that is kept too.
        ours = {"offload_prompt_only": False, "sync_load_budget_bytes": sys.maxsize}
        config.kv_transfer_config.kv_connector_extra_config.update(ours)


def adapt(scheduler: Any) -> None:
    if IS_OLDER:
        role = KVConnectorRole.SCHEDULER
        scheduler.connector = _WithinStep(scheduler.vllm_config, role, scheduler.kv_cache_config)
    else:  # Blocks that wait to be freed would make reset_prefix_cache fail during a step.
        scheduler.defer_block_free = False


def jobs(metadata: Any) -> tuple[list[Job], list[Job]]:
    """Returns a step's saves and its loads."""
    if IS_OLDER:
        saves = [(name, *specs) for name, specs in metadata.reqs_to_store.items()]
        loads = [(name, *specs[::-1]) for name, specs in metadata.reqs_to_load.items()]
    else:
        saves = [(job.req_id, job.src_spec, job.dst_spec) for job in metadata.store_jobs.values()]
        loads = [(job.req_id, job.dst_spec, job.src_spec) for job in metadata.load_jobs.values()]
    return [_job(*each) for each in saves], [_job(*each) for each in loads]


def _job(request_id: str, on_device: Any, on_host: Any) -> Job:
    pairs = zip(on_device.block_ids.tolist(), on_host.block_ids.tolist(), strict=True)
    return Job(request_id, list(pairs))


def report(metadata: Any, workers: int, saved: Transfer, loaded: Transfer) -> Any:
    """Says that a step's jobs are done. vLLM waits for an answer from each of its ``workers``."""
    if IS_OLDER:
        moved = {"GPU_to_CPU": saved, "CPU_to_GPU": loaded}
        data = {
            name: [{"op_size": size, "op_time": seconds}]
            for name, (size, seconds) in moved.items()
            if size
        }
        stats = offloading_connector.OffloadingConnectorStats(data)
        return KVConnectorOutput(kv_connector_stats=stats) if data else None
    finished = dict.fromkeys([*metadata.store_jobs, *metadata.load_jobs], workers)
    answer = offloading_connector.OffloadingWorkerMetadata(finished)
    if saved.size:
        answer.transfer_stats.store.record(*saved)
    if loaded.size:
        answer.transfer_stats.load.record(*loaded)
    # A request waits for its load only if the host has every one of its tokens.
    waiting = {job.req_id for job in metadata.load_jobs.values() if not job.sync}
    return KVConnectorOutput(finished_recving=waiting, kv_connector_worker_meta=answer)


class _WithinStep(offloading_connector.OffloadingConnector):
    """The connector of 0.16, with every job done in the step that it is made in.

    A request that waited for its load would hold blocks and could not be preempted, so two of them
    could fill the cache and stop the engine for good.
    """

    def __init__(self, config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(config, role, kv_cache_config)
        self._arguments = config, role, kv_cache_config
        self._size = config.cache_config.block_size
        self._local_blocks = 0  # What the device has of the request that is being scheduled.

    def get_num_new_matched_tokens(self, request: Any, on_device: int) -> tuple[int | None, bool]:
        if request.skip_reading_prefix_cache:
            return 0, False
        count, _ = super().get_num_new_matched_tokens(request, on_device)
        self._local_blocks = on_device // self._size
        if count and on_device + count == request.num_tokens:  # A token must be left to compute.
            count -= self._size
        return count, False

    def update_state_after_alloc(self, request: Any, blocks: Any, on_host: int) -> None:
        if on_host:  # vLLM loads all the blocks that have no hash yet, and these have got theirs.
            held, first = blocks.blocks[0], self._local_blocks
            to_load = held[first : first + on_host // self._size]
            blocks = KVCacheBlocks(([*held[:first], *(KVCacheBlock(b.block_id) for b in to_load)],))
        super().update_state_after_alloc(request, blocks, on_host)

    def build_connector_meta(self, scheduled: Any) -> Any:
        metadata, inner = super().build_connector_meta(scheduled), self.connector_scheduler
        done = set(metadata.reqs_to_store), set(metadata.reqs_to_load)
        self.update_connector_output(KVConnectorOutput(*done))
        # Under async scheduling vLLM would pass over a block whose last token it has yet to see.
        for name in scheduled.num_scheduled_tokens.keys() & inner._next_stored_block_idx.keys():
            known = len(inner._requests[name].block_hashes)
            inner._next_stored_block_idx[name] = min(inner._next_stored_block_idx[name], known)
        return metadata

    def reset_cache(self) -> bool:
        """This release cannot empty the host's cache, so it gets a new index."""
        fresh = offloading_connector.OffloadingConnector(*self._arguments).connector_scheduler
        self.connector_scheduler.manager = fresh.manager
        self.connector_scheduler._next_stored_block_idx.clear()
        return True
