"""What --speculative-config makes of MTP and EAGLE-3 heads."""

import pytest

from tests.support import heads, sdk
from tests.support.engines import configure
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these are for vLLM 0.13 and later")


@pytest.mark.parametrize("method", ["mtp", "glm4_moe_mtp", "qwen3_5_mtp"])
def test_every_spelling_of_mtp(models, method):
    model = models.get("glm4_moe", **heads.GLM)
    spec = spec_of(configure(model, speculative_config={"method": method}))
    assert spec.has_draft_head and (spec.speculation.method, spec.lookahead) == ("mtp", 1)


def test_mtp_from_another_checkpoint_is_refused(models, llama):
    config = {"method": "deepseek_mtp", "model": llama.path, "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="read from the served checkpoint"):
        configure(models.get("glm4_moe", **heads.GLM), speculative_config=config)


def test_a_head_in_the_speculators_format_names_its_method_and_its_drafts(llama):
    model = heads.eagle3(llama, "speculators", [0, 1])
    spec = spec_of(configure(model, speculative_config={"model": model.head_path}))
    assert spec.framework == STATIC and spec.has_draft_head and spec.lookahead == 3
    assert spec.target.draft_head.has_embeddings
