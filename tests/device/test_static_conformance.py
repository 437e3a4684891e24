"""CPU mode against Hugging Face."""

import pytest

from tests.support.devices import NGRAM, conforms, make_spec
from vllm_neuron.frameworks.registry import STATIC

BUILDS = {
    "slots": {},
    "one-slot": {"slots": 1, "max_len": 100},
    "longer-than-a-prefill-graph": {"max_len": 700, "slots": 3},
    "own-buckets": {"prefill_buckets": [24, 100], "decode_buckets": [50]},
    "speculation": {"speculation": NGRAM},
    "paged": {"paged": True},
    "paged-one-slot": {"paged": True, "slots": 1},
    "paged-speculation": {"paged": True, "speculation": NGRAM},
    "bfloat16": {"dtype": "bfloat16", "max_len": 64},
}


@pytest.mark.parametrize("build", BUILDS)
def test_build(llama, build):
    conforms(make_spec(STATIC, llama, **BUILDS[build]), llama)
