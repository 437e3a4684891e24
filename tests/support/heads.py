"""Tiny checkpoints with MTP and EAGLE-3 heads in their published layouts, and their drafts."""

import copy
import functools
import json
import shutil
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import architectures
from tests.support.models import SIZES, VOCABULARY, Model, save
from tests.support.multimodal import multimodal
from tests.support.pictures import with_processor
from vllm_neuron.device.spec import Speculation
from vllm_neuron.model.weights.head_weights import has_embeddings
from vllm_neuron.settings.checkpoint import read_checkpoint

WIDTH = SIZES["hidden_size"]
GLM = architectures.HEAD | {"n_routed_experts": 4, "num_experts_per_tok": 2, "use_qk_norm": True}
GLM |= {"moe_intermediate_size": 32, "attention_bias": True}
_WEIGHTS = shutil.ignore_patterns("*.safetensors")
_QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
_QWEN_NAMES |= {"post_norm": "norm", "mtp_block": "layers.0"}


class WithHead(Model):
    """``path`` has the target. ``speculative_config(k)`` or ``speculation(k)`` adds its head."""

    head_path = None

    @property
    def checkpoint(self):
        return read_checkpoint(self.path)

    def speculative_config(self, count):
        config = {"method": "eagle3", "model": self.head_path} if self.head_path else {}
        return {"method": "mtp", "num_speculative_tokens": count} | config

    def speculation(self, count):
        if not self.head_path:
            return Speculation("mtp", count)
        draft, has_own = read_checkpoint(self.head_path), has_embeddings(self.head_path)
        return Speculation("eagle3", count, draft, fused=True, has_own_embeddings=has_own)

    @torch.no_grad()
    def drafts(self, tokens, count, target=None):
        """The head's greedy continuation, with no cache. ``target`` may replace the target."""
        hidden, drafts = self._hidden(target or self.hf, torch.tensor([tokens[:-1]])), []
        for _ in range(count):
            token, state = self._step(torch.tensor([tokens[1:] + drafts]), hidden)
            drafts.append(token)
            hidden = torch.cat([hidden, state[:, -1:]], 1)
        return drafts


class _WithMtp(WithHead):
    """transformers' own MtpModel is the reference."""

    def _hidden(self, hf, ids):
        return hf.base_model(input_ids=ids, use_cache=False).last_hidden_state

    def _step(self, ids, hidden):
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        state = self.head.forward_layer(0, hidden, positions, None, input_ids=ids)
        return int(self.hf.lm_head(state)[0, -1].argmax()), state


@functools.cache
def mtp(models, model_type, is_good=False, has_processor=False):
    """A model with an MTP head. It needs transformers 5.

    ``qwen3_5`` and ``qwen3_5_moe`` are multimodal. With ``is_good``, the next token depends mostly
    on the last one, so that most of the head's drafts are right and some are wrong.
    """
    from transformers.modeling_layers import MtpModel

    if is_whole := model_type in ("qwen3_5", "qwen3_5_moe"):
        base = (
            with_processor(models, model_type)[0]
            if has_processor
            else multimodal(models, model_type)
        )
    elif model_type == "glm4_moe":
        base = models.get(model_type, **GLM)
    else:
        base = architectures.tiny(models, model_type)
    hf, folder = copy.deepcopy(base.hf), Path(f"{base.path}-mtp-{is_good}")
    if is_good:
        _weaken_layers(hf)
    save(hf, folder)
    shutil.copytree(base.path, folder, dirs_exist_ok=True, ignore=_WEIGHTS)
    text = copy.copy(hf)
    text.config = copy.deepcopy(hf.config.get_text_config())
    text.config.num_mtp_layers, text.config.mtp_layer_types = 1, ["full_attention"]
    torch.manual_seed(2)
    head = MtpModel(text, 1).eval()
    layer = head.layers[0]
    for name, tensor in layer.state_dict().items():
        is_norm = "norm" in name and "qwen" not in model_type  # Qwen's norms add the 1 themselves.
        tensor.copy_(0.2 * torch.randn_like(tensor) + is_norm)
    if is_good:
        _weaken_layers(layer)
        layer.eh_proj.weight.data = (
            0.002 * torch.randn(WIDTH, 2 * WIDTH) + torch.eye(WIDTH, 2 * WIDTH) * 0.2
        )
        layer.enorm.weight.data.fill_("qwen" not in model_type)
        layer.post_norm.load_state_dict(hf.get_decoder().norm.state_dict())
    # MtpModel initializes the modules that it shares, so those are read again.
    kind = (
        transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    )
    hf.load_state_dict(kind.from_pretrained(folder).state_dict())
    file = folder / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes()) | _published(layer, hf, model_type)
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    made = _WithMtp(folder, hf)
    made.head = head
    return made


def _weaken_layers(module):
    for name, tensor in module.named_parameters():
        if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            tensor.data *= 0.004


def _published(layer, hf, model_type):
    """Names an MTP layer's tensors as its publisher does, with each expert's matrices apart."""
    weights = {}
    for name, tensor in layer.state_dict().items():
        first, _, rest = name.partition(".")
        if "qwen" in model_type:
            name = f"mtp.{_QWEN_NAMES[first]}.{rest}"
        else:
            own = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(first, f"{first}.")
            prefix = f"model.layers.{hf.config.num_hidden_layers}."
            name = prefix + own + rest
            weights[f"{prefix}embed_tokens.weight"] = hf.model.embed_tokens.weight.data
            weights[f"{prefix}shared_head.head.weight"] = hf.lm_head.weight.data
        owner, _, leaf = name.rpartition(".")
        if not owner.endswith(".experts"):
            weights[name] = tensor
            continue
        kinds = ["gate", "up"] if leaf == "gate_up_proj" else ["down"]
        for index, expert in enumerate(tensor):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                weights[f"{owner}.{index}.{kind}_proj.weight"] = matrix
    return {name: each.clone() for name, each in weights.items()}


class _WithEagle3(WithHead):
    """The reference is the published architecture in plain PyTorch."""

    def _hidden(self, hf, ids):
        states = hf(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states
        joined = torch.cat([states[at] for at in self.taps], -1)
        if "input_norm.weight" in self.weights:
            joined = self._norm("input_norm", joined)
        return self._product("fc", joined)

    def _norm(self, name, states):
        mean = states.square().mean(-1, keepdim=True)
        return states * (mean + 1e-6).rsqrt() * self.weights[f"{name}.weight"]

    def _product(self, name, states):
        return states @ self.weights[f"{name}.weight"].T

    def _step(self, ids, hidden):
        table = self.weights.get("embed_tokens.weight", self.hf.get_input_embeddings().weight)
        normed, length = self._norm("midlayer.hidden_norm", hidden), ids.shape[1]
        joined = torch.cat([self._norm("midlayer.input_layernorm", table[ids]), normed], -1)
        query, key, value = (
            self._product(f"midlayer.self_attn.{each}_proj", joined)[0].view(length, -1, 16)
            for each in "qkv"
        )
        angles = torch.arange(length)[:, None, None] * 500.0 ** (-torch.arange(8) / 8)

        def rotated(heads):
            turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(angles**0, angles)
            return torch.cat([turned.real, turned.imag], -1)

        key, value = (each.repeat_interleave(2, 1) for each in (rotated(key), value))
        scores = torch.einsum("qhd,khd->hqk", rotated(query), key) / 4
        scores += torch.full((length, length), -torch.inf).triu(1)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)
        state = self._product("midlayer.self_attn.o_proj", mixed)
        state = state + (normed if self.norms_residual else hidden)
        inner = self._norm("midlayer.post_attention_layernorm", state)
        gate, up = (self._product(f"midlayer.mlp.{each}_proj", inner) for each in ("gate", "up"))
        state = state + self._product("midlayer.mlp.down_proj", gate * gate.sigmoid() * up)
        index = int(self._product("lm_head", self._norm("norm", state))[0, -1].argmax())
        return index + int(self.weights["d2t"][index]), state


def eagle3(target, layout="plain", taps=None):
    """``target`` with a random EAGLE-3 head. models.eagle3_pair has one that is often right.

    The layout "plain" borrows the target's embeddings, and "narrow" has its own and another width.
    "speculators" is that library's format, with a norm before `fc`.
    """
    torch.manual_seed(3)
    width, layers = (
        48 if layout == "narrow" else WIDTH,
        target.hf.config.get_text_config().num_hidden_layers,
    )
    is_known = torch.arange(VOCABULARY) % 7 != 3  # Two cores cannot divide the 439 evenly.
    known, count = is_known.nonzero()[:, 0], len(taps or "123")
    shapes = {"fc": (width, count * WIDTH), "lm_head": (len(known), width), "norm": (width,)}
    layer = {"self_attn.q_proj": (64, 2 * width), "self_attn.o_proj": (width, 64)}
    layer |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (32, 2 * width))
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (80, width))
    layer |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (width,))
    layer["mlp.down_proj"] = width, 80
    shapes |= {f"midlayer.{name}": each for name, each in layer.items()}
    shapes |= {} if layout == "plain" else {"embed_tokens": (VOCABULARY, width)}
    shapes |= {"input_norm": (count * WIDTH,)} if layout == "speculators" else {}
    weights = {
        f"{name}.weight": 0.15 * torch.randn(each) + (len(each) == 1)
        for name, each in shapes.items()
    }
    if layout != "speculators":  # The target's states are large, and would drown the layer's.
        weights["fc.weight"] *= 0.1
    weights |= {"d2t": known - torch.arange(len(known)), "t2d": is_known}
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": width}
    config |= {"intermediate_size": 80, "head_dim": 16, "rope_theta": 500.0, "rms_norm_eps": 1e-6}
    own = {"draft_vocab_size": len(known), "target_hidden_size": WIDTH}
    named, stored = {"eagle_aux_hidden_state_layer_ids": taps}, weights
    if layout == "speculators":
        proposals = {"proposal_methods": [{"speculative_tokens": 3}]}
        config = {"transformer_layer_config": config, "speculators_config": proposals} | named
        config |= {"speculators_model_type": "eagle3", "norm_before_fc": True}
        stored = {name.replace("midlayer", "layers.0"): each for name, each in weights.items()}
    else:
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": named}
    folder = Path(f"{target.path}-eagle3-{layout}-{taps}")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | own))
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    made = _WithEagle3(target.path, target.hf)
    made.head_path, made.weights, made.norms_residual = (
        str(folder),
        weights,
        layout == "speculators",
    )
    made.taps = taps or (2, layers // 2, layers - 3)
    return made


def edited(model, folder, edit):
    """A copy of a model with an MTP head, whose stored tensors ``edit`` has changed in place."""
    file = shutil.copytree(model.path, folder) / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    edit(weights)
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    made = copy.copy(model)
    made.path = str(folder)
    return made
