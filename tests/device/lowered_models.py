"""Models whose own code goes wrong under torch-xla, or breaks the rules for graphs."""

import torch
import transformers


class FaultyConfig(transformers.LlamaConfig):
    model_type = "faulty"


class FaultyForCausalLM(transformers.LlamaForCausalLM):
    config_class = FaultyConfig

    def __init__(self, config):
        super().__init__(config)
        fault = getattr(self, config.fault)
        self.model.norm.register_forward_hook(lambda module, inputs, states: fault(states))

    def sorts(self, states):
        return states.sort()[0]

    def splits(self, states):
        """The graph replaces this, unless it is hidden from that."""
        return torch.cat(states.split([24, 40], -1)[::-1], -1)

    def splits_unseen(self, states):
        with torch._C.DisableTorchFunction():
            return self.splits(states)

    def gives_nan_in_a_later_row(self, states):
        if states.device.type != "xla":
            return states
        is_first = torch.arange(len(states), device=states.device)[:, None, None] == 0
        return torch.where(is_first, states, torch.nan)

    def gains_a_weight(self, states):
        if not states.is_meta and not hasattr(self, "gain"):
            self.gain = torch.nn.Parameter(torch.ones(1, dtype=states.dtype), requires_grad=False)
        return states * self.gain

    def routes(self, states):
        """It does what routers do, in every spelling that the graph replaces."""
        scores, picks = torch.topk(states, 3, sorted=False)
        worst = states.topk(1, largest=False).indices
        marks = (
            torch.zeros_like(states).scatter_(-1, picks, 1).scatter(2, worst, scores.sum(-1, True))
        )
        picked = states.gather(-1, picks) * self.model.norm.weight[picks - 64]
        kept = states.clone().masked_fill_(states > 0.75, 0.5).masked_fill(marks == 1.0, -2.5)
        return kept + marks + picked.sum(-1, keepdim=True)


def break_every_rule(model):
    """Changes this package too, so nothing else can be lowered in the process afterwards."""
    from vllm_neuron.frameworks.static.graph import shapes
    from vllm_neuron.frameworks.static.graph.attention import kv_cache
    from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
    from vllm_neuron.frameworks.static.graph.layers import linear, moe, scans
    from vllm_neuron.frameworks.static.graph.parallel import collectives

    def step(query, key, value, decay, beta, state):
        written = beta * (value - key @ (state * decay))
        state = state * decay + key.mT * written
        return query @ state, written

    def inputs(self, graph, rows, inputs=InputBuilder.__call__):
        made = inputs(self, graph, rows)
        blocks, offsets = made["slot_mapping"].unbind(-1)
        offsets[blocks == self.scratch] = 0
        return made

    def summed(module, part):
        cores = getattr(module, "cores", None)
        return cores.sum(part.float()).to(part.dtype) if cores else part

    def of_all(block, hidden, marks, weights, scales):
        picks = (marks * torch.arange(marks.shape[2], device=marks.device)).sum(2)
        outputs = moe._of_picked(block, hidden, picks, scales)
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)

    scans._step, linear.summed, moe._of_all = step, summed, of_all
    kv_cache.with_slots_written = lambda table, slots, rows: table.index_copy(0, slots, rows)
    InputBuilder.__call__, shapes._in_tiles = inputs, lambda width: width
    collectives.Collectives.join = lambda self, share: self.gather(share)

    def wasteful(module, inputs, logits):
        if logits.device.type != "xla":
            return logits
        places = torch.arange(8, device=logits.device)
        indices = logits.flatten()[:8192].long().abs() % 3
        results = [
            logits.sort()[0],
            logits.flatten().index_select(0, indices),
            (places[:, None] < places).float(),
            logits.double(),
            torch.cat([indices, indices + 1]),
            logits.to(torch.float8_e4m3fn).float(),
            *(logits.float() + each for each in range(2, 20)),
        ]
        return logits + 0 * sum(each.sum().to(logits.dtype) for each in results)

    model.lm_head.register_forward_hook(wasteful)


if hasattr(transformers, "Qwen3NextConfig"):

    class UnrulyConfig(transformers.Qwen3NextConfig):
        model_type = "unruly"

    class UnrulyForCausalLM(transformers.Qwen3NextForCausalLM):
        config_class = UnrulyConfig

        def __init__(self, config):
            super().__init__(config)
            break_every_rule(self)
