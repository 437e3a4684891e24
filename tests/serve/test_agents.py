"""The manual's server for agents, with a tiny Qwen3.5, through the manual's two clients."""

import json
import shutil

import pytest

from tests.support import heads, manual, sdk
from tests.support.models import VOCABULARY, tokenizer
from tests.support.server import serve

pytestmark = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
PAGE = manual.CHECKOUT / "docs" / "agents.md"
SMALLER = "--tensor-parallel-size 1 --max-model-len 1024 --max-num-seqs 2".split()
# As Qwen's own does, it ends a prompt with tokens that the next turn's history lacks.
TEMPLATE = """{% for m in messages %}{{ m.role }}: {{ m.content or '' }}
{%- for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}assistant: <think></think>"""


@pytest.mark.parametrize("where", ["cpu", pytest.param("static", marks=pytest.mark.slow)])
def test_both_clients_call_a_tool_and_find_their_history_cached(models, tmp_path, where):
    _, _, name, *flags = next(manual.commands(PAGE)).words
    shutil.copytree(heads.mtp(models, "qwen3_5", is_good=True).path, tmp_path / name)
    words = tokenizer(VOCABULARY - 4)
    words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    words.chat_template = TEMPLATE
    words.save_pretrained(tmp_path / name)
    unnamed = {"VLLM_NEURON_FRAMEWORK": ""}
    with serve(name, where, tmp_path, *flags, *SMALLER, env=unnamed) as server:
        for language, program in manual.blocks(PAGE):
            if language == "python":
                printed = []
                names = {"print": lambda *values, printed=printed: printed.extend(values)}
                exec(program.replace("http://localhost:8000", server.url), names)
                arguments, cached = printed
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                assert arguments["room"].strip() in ("hall", "attic") and cached >= 256
        assert server.metric("vllm:spec_decode_num_draft_tokens_total")
        on_host = server.metric("neuron:sampled_rows_total", where="host")
        assert where == "cpu" or on_host < 0.05 * server.metric(
            "neuron:sampled_rows_total", where="device"
        )
        assert " snapshots" in server.log
