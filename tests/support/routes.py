"""What each of vLLM's routes does here, and how a test tries it."""

import re
from pathlib import Path

import vllm

_DECLARATION = re.compile(r'@\w*(?:router|app)\.(?:get|post|put|delete|websocket)\(\s*"([^"]+)"')
_CHAT = {"model": "m", "messages": [{"role": "user", "content": "one"}], "max_tokens": 2}
_COMPLETION = {"model": "m", "prompt": "one", "max_tokens": 2}
_RESPONSE = {"model": "m", "input": "one", "max_output_tokens": 2}
_GENERATED = {"request_id": "r", "choices": [{"index": 0, "token_ids": [5, 6]}]}

# These must answer with status 200. Each has the body of its request. They are tried in this order.
WORKING = {
    **dict.fromkeys(
        """
        /health /health_generate /ping /load /version /metrics /v1/models /server_info
        /tokenizer_info /get_world_size /kv_event_sources /is_scaling_elastic_ep /weight_info
        /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /is_sleeping /is_paused
        """.split()
    ),
    **dict.fromkeys(["/v1/completions", "/v1/completions/render", "/invocations"], _COMPLETION),
    **dict.fromkeys(["/v1/chat/completions", "/v1/chat/completions/render"], _CHAT),
    **dict.fromkeys(["/v1/messages", "/v1/messages/render", "/v1/messages/count_tokens"], _CHAT),
    **dict.fromkeys(["/v1/responses", "/v1/responses/render"], _RESPONSE),
    "/v1/chat/completions/batch": _CHAT | {"messages": [_CHAT["messages"]]},
    "/v1/chat/completions/derender": {"model": "m", "generate_response": _GENERATED},
    "/v1/completions/derender": {"model": "m", "generate_responses": [_GENERATED]},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"max_tokens": 2}},
    "/generative_scoring": {"query": "one", "items": ["two"], "label_token_ids": [5, 6]},
    "/tokenize": {"model": "m", "prompt": "one"},
    "/detokenize": {"model": "m", "tokens": [5, 6]},
    "/abort_requests": {"request_ids": ["x"]},
    "/inference/v1/abort_requests": {"request_ids": ["x"]},
    "/collective_rpc": {"method": "check_health"},
    "/update_weight_version": {"new_version": "2"},
    **dict.fromkeys(["/pause", "/release_kv_cache_memory", "/wake_up", "/resume"]),
}
# These need more than one request, or another model. Each has the file whose tests try it.
TRIED_ELSEWHERE = {
    **dict.fromkeys(
        """
        /start_profile /stop_profile /sleep /v1/load_lora_adapter /v1/unload_lora_adapter /adapters
        /adapters/{adapter_name} /v1/responses/{response_id} /v1/responses/{response_id}/cancel
        /v1/decisions /v1/systemone
        """.split(),
        "tests/serve/test_operations.py",
    ),
    **dict.fromkeys(["/v1/embeddings", "/v2/embed"], "tests/serve/test_under_load.py"),
    **dict.fromkeys(
        "/pooling /classify /score /v1/score /rerank /v1/rerank /v2/rerank".split(),
        "tests/engine/test_pooling.py",
    ),
    **dict.fromkeys(
        ["/v1/audio/transcriptions", "/v1/audio/translations"], "tests/serve/test_speech.py"
    ),
}
# A server here never has these, or they do not depend on the backend.
IRRELEVANT = {
    "/v1/realtime": "Only a model that hears a stream has it, and those get no audio here.",
    **dict.fromkeys(
        ["/v1/fault_tolerance/apply", "/v1/fault_tolerance/status"],
        "It needs --enable-fault-tolerance, which is refused at start.",
    ),
    **dict.fromkeys(
        ["/cohere/v2/chat", "/cohere/v2/chat/render"],
        "It needs Cohere's package, and only translates to vLLM's chat route.",
    ),
    **dict.fromkeys(["/ready", "/readyz"], "A supervisor answers it by asking servers' /health."),
    "/checkpoint/status": "It reports on /checkpoint/prepare, which is refused.",
    "/generate": "It belongs to vLLM's demonstration server.",
    "/docs": "It is a static page.",
}


def declared():
    """The paths in vLLM's source, also those that only some servers have."""
    files = Path(vllm.__file__).with_name("entrypoints").rglob("*.py")
    return {path for file in files for path in _DECLARATION.findall(file.read_text())}


def listed(server):
    """The methods of each path that this server has."""
    paths = server.http.get("/openapi.json").json()["paths"]
    return {path: [each.upper() for each in methods] for path, methods in paths.items()}
