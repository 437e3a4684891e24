"""A custom logits processor in each V1 release's interface: it forces ``target`` + position."""

import importlib.util


def _force(logits, target, position):
    if target < 0:
        raise RuntimeError("no such target")
    logits[target + position] += 1000
    return logits


if importlib.util.find_spec("vllm.v1.sample.logits_processor"):
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

    class Counting(AdapterLogitsProcessor):
        def is_argmax_invariant(self):
            return False

        def new_req_logits_processor(self, params):
            target = (params.extra_args or {}).get("target")
            return target and (lambda output, logits: _force(logits, target, len(output)))

else:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

    class Counting(LogitsProcessor):
        def __init__(self, vllm_config, req_states):
            self.states, self.targets = req_states, {}

        def add_request(self, req_idx, sampling_params):
            self.targets[req_idx] = (sampling_params.extra_args or {}).get("target")
            return self.targets[req_idx] is not None

        def apply(self, logits, ctx):
            for row, index in enumerate(ctx.idx_mapping_np):
                position = int(ctx.pos[row]) + 1 - int(self.states.prompt_len.np[index])
                _force(logits[row], self.targets[index], position)
            return logits
