"""Tiny random checkpoints, and Hugging Face's answers for them."""

import copy
import json
import random
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

from vllm_neuron.model.checkpoint import Checkpoint

VOCABULARY = 512
EOS = 1  # Token 0 stays an ordinary token, which the libraries like to use as padding.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def prompt(length, seed=0):
    chance = random.Random(f"{length} {seed}")
    return [chance.randrange(2, VOCABULARY) for _ in range(length)]


def tokenizer(size=VOCABULARY):
    """Byte-level, so that it can spell any text and any grammar."""
    core = tokenizers.ByteLevelBPETokenizer()
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 6))) for _ in range(3000)]
    core.train_from_iterator(
        [" ".join(words)], size, special_tokens=["<zero>", "</s>"], show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, eos_token="</s>", chat_template=TEMPLATE
    )


class Model:
    def __init__(self, path, hf):
        self.path = str(path)
        self.hf = hf.eval()

    @property
    def checkpoint(self):
        return Checkpoint(self.path, json.loads(Path(self.path, "config.json").read_text()))

    @torch.no_grad()
    def logits(self, tokens):
        ids = torch.tensor([tokens])
        return self.hf(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[
            0
        ]

    def greedy(self, tokens, count, edit=lambda output, logits: logits):
        """With no cache and no stop. ``edit`` may change each step's logits."""
        output = []
        for _ in range(count):
            output.append(int(edit(output, self.logits([*tokens, *output])[-1]).argmax()))
        return output

    def with_adapter(self, name, seed, **settings):
        """A PEFT adapter's folder, and this model with it merged."""
        import peft

        torch.manual_seed(seed)
        config = peft.LoraConfig(init_lora_weights=False, **settings)
        adapted = peft.get_peft_model(copy.deepcopy(self.hf), config)
        folder = Path(self.path + "-adapters", name)
        adapted.save_pretrained(folder)
        return Model(folder, adapted.merge_and_unload())

    def perturbed(self, name, noise):
        """A draft that is often right: these weights and a little noise."""
        torch.manual_seed(1)
        hf = copy.deepcopy(self.hf)
        for parameter in hf.parameters():
            parameter.data += noise * torch.randn_like(parameter)
        return save(hf, Path(f"{self.path}-{name}"))

    def favouring(self, token):
        """A model that often says ``token``."""
        hf = copy.deepcopy(self.hf)
        hf.lm_head.weight.data[token] *= 3
        return save(hf, Path(f"{self.path}-favouring-{token}"))


def eagle_pair(models):
    """A target, and a draft in EAGLE's published format that is often right.

    The draft is the target's one layer, fed the embedding and a trace of the hidden state.
    """
    base = models.get("llama", num_hidden_layers=1)
    hf = copy.deepcopy(base.hf)
    table, layer = hf.model.embed_tokens.weight.data, hf.model.layers[0]
    table /= table.square().mean(-1, keepdim=True).sqrt()
    for norm in layer.input_layernorm, hf.model.norm:
        norm.weight.data.fill_(1)
    layer.self_attn.o_proj.weight.data *= 0.2
    folder = Path(f"{base.path}-eagle")
    hf.config.save_pretrained(folder)
    weights = {
        f"layers.0.{name}": each
        for name, each in layer.state_dict().items()
        if "input_layernorm" not in name
    }
    weights["fc.weight"] = torch.cat([torch.eye(64), 0.01 * torch.eye(64)], 1)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return save(hf, Path(f"{base.path}-target")), Model(folder, hf)


def eagle3_pair(models):
    """A target, and a draft in EAGLE 3's published format that is often right.

    Only the target's first layer does much. The draft is that layer, fed the embedding alone, and
    its head lacks every seventh token.
    """
    base = models.get("llama", num_hidden_layers=7)
    hf = copy.deepcopy(base.hf)
    first, *others = hf.model.layers
    for layer in others:
        layer.self_attn.o_proj.weight.data *= 0.002
        layer.mlp.down_proj.weight.data *= 0.002
    hf.model.embed_tokens.weight.data *= 0.1  # The draft's residual stream has no embedding.
    weights = {f"midlayer.{name}": each for name, each in first.state_dict().items()}
    for name in "qkv":
        projection = weights[f"midlayer.self_attn.{name}_proj.weight"]
        weights[f"midlayer.self_attn.{name}_proj.weight"] = torch.cat(
            [projection, 0 * projection], 1
        )
    is_known = torch.arange(VOCABULARY) % 7 != 0
    known = is_known.nonzero()[:, 0]
    weights |= {
        "midlayer.hidden_norm.weight": torch.ones(64),
        "fc.weight": 1e-4 * torch.randn(64, 3 * 64),
        "norm.weight": hf.model.norm.weight.data.clone(),
        "lm_head.weight": hf.lm_head.weight.data[known],
        "d2t": known - torch.arange(len(known)),
        "t2d": is_known,
    }
    folder, config = Path(f"{base.path}-eagle3"), copy.deepcopy(hf.config)
    config.num_hidden_layers, config.draft_vocab_size = 1, len(known)
    config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return save(hf, Path(f"{base.path}-target")), Model(folder, hf)


def save(hf, folder):
    hf.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return Model(folder, hf)


class Models:
    def __init__(self, folder):
        self._folder = folder
        self._made = {}

    def get(self, model_type, seed=0, **changes):
        """A change to ``...`` leaves that size out."""
        key = repr((model_type, seed, changes))
        if key not in self._made:
            torch.manual_seed(seed)
            sizes = {name: value for name, value in (SIZES | changes).items() if value is not ...}
            config = transformers.AutoConfig.for_model(model_type, **sizes)
            if hasattr(config, "_experts_implementation"):
                config._experts_implementation = "eager"
            hf = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
            for name, tensor in (*hf.named_parameters(), *hf.named_buffers()):
                if name.endswith("A_log"):  # A state that fades at once would hide faults.
                    tensor.data.uniform_(-6, -2)
                # So would biases that start at 0, and norms that start at 1.
                elif name.endswith(("_bias", "layer_scalar")) or (
                    tensor.dim() == 1 and isinstance(tensor, torch.nn.Parameter)
                ):
                    tensor.data += 0.1 * torch.randn_like(tensor)
            self._made[key] = save(hf, self._folder / f"{model_type}-{len(self._made)}")
        return self._made[key]
