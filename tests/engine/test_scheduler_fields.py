"""Each field that a scheduler sends is read by the runner, or is known not to matter."""

import ast
import dataclasses
import importlib
from pathlib import Path

import pytest

import vllm_neuron
from tests.support import sdk

MEDIA = "The core encodes an image when a Row first needs it. V0 refuses all but tokens."
CONNECTORS = "Other connectors are refused, and the one that offloads needs only its metadata."
PIPELINE = "It is for vLLM's way to run a pipeline. Our last stage has all tokens itself."
MULTI_STEP = "It is for --num-scheduler-steps, which is ignored."
ENGINES_OWN = "Only vLLM's own scheduler and engine read it."
VLLMS_DRAFTS = "It is for vLLM's own speculative worker. The core makes and checks its drafts."
SWAPPING = "Preemption recomputes, and the samples of a request share only full blocks."

# By class: the fields that the runner reads, and for each of the others why it need not.
V1 = {
    "SchedulerOutput": (
        """scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens finished_req_ids
        scheduled_spec_decode_tokens preempted_req_ids kv_connector_metadata""",
        {
            "total_num_scheduled_tokens": "It is the sum of num_scheduled_tokens.",
            "num_common_prefix_blocks": "It is a hint for a GPU's attention kernel.",
            "new_block_ids_to_zero": "The core clears the whole cache once a NaN has entered it.",
            "kv_cache_block_copies": "Only a hit on part of a block needs a copy, and that needs "
            "recurrent cache layers or blocks of several sizes. We declare neither.",
            "num_spec_tokens_to_schedule": "It varies only with a setting that we refuse.",
            "mamba_prefill_checkpoints": "It is for recurrent cache layers, and we declare none.",
            "skip_drafts": "The core itself makes no drafts for a request that cannot use them.",
            "has_structured_output_spec_decode": "Speculation turns async scheduling off.",
            "has_structured_output_requests": ENGINES_OWN,
            "pending_structured_output_tokens": ENGINES_OWN,
            "num_invalid_spec_tokens": ENGINES_OWN,
            "iteration_details": ENGINES_OWN,
            **dict.fromkeys(
                """scheduled_encoder_inputs free_encoder_mm_hashes encoder_input_updates
                encoder_cache_events encoder_cache_epoch scheduled_encoder_input_stats
                ec_manager_metadata""".split(),
                MEDIA,
            ),
            **dict.fromkeys(
                """kv_connector_block_state ec_connector_metadata
                aux_output_connector_metadata has_sync_kv_loads has_pending_kv_transfers
                partial_tail_offloads block_table_updates kv_checksum_scheduled
                kv_checksums_to_send""".split(),
                CONNECTORS,
            ),
        },
    ),
    "NewRequestData": (
        """req_id prompt_token_ids prefill_token_ids sampling_params pooling_params block_ids
        num_computed_tokens lora_request mm_features prompt_embeds prompt_is_token_ids
        prompt_embeds_offset""",
        {
            "replay_start": "It is for windows that are replayed, and ours are cached.",
        },
    ),
    "CachedRequestData": (
        "req_ids resumed_req_ids all_token_ids new_block_ids num_computed_tokens",
        {
            "new_token_ids": PIPELINE,
            "num_output_tokens": "vLLM drops a running request's output only after a connector's "
            "failed load. A preempted request comes back with all of its tokens.",
        },
    ),
    "GrammarOutput": (
        "structured_output_request_ids grammar_bitmask",
        {"num_acceptable_drafts": "The runner itself drops the drafts from the first -1 on."},
    ),
}
V0 = {
    "SequenceGroupMetadata": (
        """request_id is_prompt seq_data sampling_params block_tables pooling_params lora_request
        computed_block_nums token_chunk_size""",
        {
            "do_sample": "The core samples exactly when a chunk reaches the sequence's end.",
            "state": MULTI_STEP,
            "num_speculative_tokens": VLLMS_DRAFTS,
            "prompt_adapter_request": "--enable-prompt-adapter is refused at start.",
            **dict.fromkeys(
                """token_type_ids multi_modal_data multi_modal_placeholders encoder_seq_data
                cross_block_table""".split(),
                MEDIA,
            ),
        },
    ),
    "ExecuteModelRequest": (
        "seq_group_metadata_list finished_requests_ids async_callback",
        {
            "virtual_engine": PIPELINE,
            "num_lookahead_slots": "It is the configured number of drafts, which the Spec has.",
            **dict.fromkeys(("num_steps", "last_sampled_token_ids"), MULTI_STEP),
            **dict.fromkeys(
                ("blocks_to_swap_in", "blocks_to_swap_out", "blocks_to_copy"), SWAPPING
            ),
            **dict.fromkeys(
                ("running_queue_size", "previous_hidden_states", "spec_step_idx"), VLLMS_DRAFTS
            ),
        },
    ),
}
TABLE, MODULE = (V0, "vllm.sequence") if sdk.IS_V0 else (V1, "vllm.v1.core.sched.output")
SOURCES = (
    ["v0/runner.py", "v0/worker.py"]
    if sdk.IS_V0
    else ["v1/runner.py", "v1/media.py", "compat/v1.py"]
)


def names_in_the_runner():
    """Its attributes, its parameters, and the strings that it may pass to ``getattr``."""
    names = set()
    for source in SOURCES:
        tree = ast.parse(Path(vllm_neuron.__file__).parent.joinpath(source).read_text())
        for node in ast.walk(tree):
            key = {ast.Attribute: "attr", ast.arg: "arg", ast.Constant: "value"}.get(type(node))
            names.add(key and getattr(node, key))
    return names


@pytest.mark.parametrize("name", TABLE)
def test_every_field_is_read_or_has_a_reason(name):
    kind = getattr(importlib.import_module(MODULE), name)
    fields = kind.__struct_fields__ if sdk.IS_V0 else [f.name for f in dataclasses.fields(kind)]
    read, irrelevant = set(TABLE[name][0].split()), TABLE[name][1]
    assert set(fields) - read - set(irrelevant) == set()
    assert read - names_in_the_runner() == set()
