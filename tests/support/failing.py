"""Requests that pass every check at admission, and fail when they run."""

import copy
import math
from pathlib import Path

from tests.support import sdk
from tests.support.models import EOS, save

# It allows only the end token, which min_tokens forbids, so it fails at its first token.
IMPOSSIBLE = {"allowed_token_ids": [EOS], "min_tokens": 2}
# This grammar ends before min_tokens, so the request fails at its fourth token.
SHORT_REGEX, TOO_MANY_TOKENS = "[0-3]{3}", {"min_tokens": 6}
NO_TOKEN_LEFT = "No token can be sampled"

EMBED = {"task": "embed"} if sdk.IS_V0 else {"runner": "pooling"}
OVERFLOWING_TOKEN = EOS  # No random prompt has it, and it is not the padding.


def overflowing(model):
    """A model whose output is NaN for any prompt with OVERFLOWING_TOKEN."""
    hf = copy.deepcopy(model.hf)
    hf.model.embed_tokens.weight.data[OVERFLOWING_TOKEN] = math.inf
    return save(hf, Path(f"{model.path}-overflowing"))
