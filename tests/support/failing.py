"""Requests that pass every check at admission, and fail when they run."""

import copy
import math
from pathlib import Path

from tests.support import sdk
from tests.support.features import DIGITS
from tests.support.models import EOS, save

# It allows only the end token, which min_tokens forbids, so it fails at its first token.
IMPOSSIBLE = {"allowed_token_ids": [EOS], "min_tokens": 2}
SPECULATION_REFUSES_IT = sdk.VLLM in ("0.13.0", "0.16.0")  # vLLM itself, because of min_tokens.
# With only digits allowed, these grammars fail at their first token and at their fourth.
ONLY_DIGITS = {"allowed_token_ids": list(DIGITS.values())}
FAILS_AT_ONCE, FAILS_LATER = "x", "[0-3]{3}x"
NO_TOKEN_LEFT = "No token can be sampled"

EMBED = {"task": "embed"} if sdk.IS_V0 else {"runner": "pooling"}
OVERFLOWING_TOKEN = 2  # Neither padding nor the check at start uses it.


def overflowing(model):
    """A model whose output is NaN for any prompt with OVERFLOWING_TOKEN."""
    hf = copy.deepcopy(model.hf)
    hf.model.embed_tokens.weight.data[OVERFLOWING_TOKEN] = math.inf
    return save(hf, Path(f"{model.path}-overflowing"))
