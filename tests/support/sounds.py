"""Tiny models that hear, real speech, and Hugging Face's logits for prompts with audio."""

import functools
import io
import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.architectures import HEAD
from tests.support.models import EOS, SIZES, VOCABULARY, prompt, save, tokenizer
from vllm_neuron.core.media import Item
from vllm_neuron.settings.checkpoint import read_checkpoint

RATE, AUDIO, BINS = 16000, VOCABULARY, 8
# As in Whisper's turbo model, the decoder has fewer layers than the encoder.
_WHISPER = {"d_model": 32, "encoder_layers": 4, "decoder_layers": 3, "num_mel_bins": BINS}
_WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
_WHISPER |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 48, "vocab_size": VOCABULARY}
_WHISPER |= {"max_source_positions": 20, "max_target_positions": 160, "begin_suppress_tokens": None}
_WHISPER |= {f"{name}_token_id": EOS for name in ("pad", "bos", "eos", "decoder_start")}
_QWEN = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
_QWEN |= {"num_mel_bins": BINS, "output_dim": 64, "downsample_hidden_size": 4}
_QWEN |= {"n_window_infer": 200}
_AUDIO_TOKENS = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>"}
_AUDIO_TOKENS |= {"audio_eos_token": "<|audio_end|>"}
_CHAT = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|audio_start|><|audio_pad|><|audio_end|>' }}"
    "{% endfor %}{% endfor %}"
)


@dataclass
class Hearing:
    path: str
    hf: object

    @property
    def checkpoint(self):
        return read_checkpoint(self.path)


class Whisper(Hearing):
    def prompt(self, *clips):
        """A clip is a seed. Every prompt has the same tokens, as real ones have."""
        ((seed,),) = clips
        features = np.random.default_rng(seed).standard_normal((BINS, 40), np.float32)
        return prompt(19), [Item(np.arange(20), key=str(seed), inputs={"input_features": features})]

    @torch.no_grad()
    def logits(self, tokens, items):
        features = torch.tensor(items[0].inputs["input_features"])[None]
        return self.hf(features, decoder_input_ids=torch.tensor([tokens])).logits[0]


class QwenASR(Hearing):
    def prompt(self, *clips):
        """A clip is a seed and its number of frames."""
        tokens, items = [], []
        for seed, frames in clips:
            features = np.random.default_rng(seed).standard_normal((BINS, frames), np.float32)
            count = 13 * (frames // 100) + (frames % 100 + 7) // 8
            tokens += prompt(14, len(items))
            inputs = {"input_audio_features": features}
            items.append(Item(len(tokens) + np.arange(count), key=str(seed), inputs=inputs))
            tokens += [AUDIO] * count
        return [*tokens, 7, 8], items

    @torch.no_grad()
    def logits(self, tokens, items):
        clips, inputs = [torch.tensor(each.inputs["input_audio_features"]) for each in items], {}
        if clips:
            frames = -(-max(each.shape[1] for each in clips) // 100) * 100
            padded = [torch.nn.functional.pad(each, (0, frames - each.shape[1])) for each in clips]
            mask = torch.arange(frames) < torch.tensor([[each.shape[1]] for each in clips])
            inputs = {"input_features": torch.stack(padded), "input_features_mask": mask.int()}
        return self.hf(input_ids=torch.tensor([tokens]), **inputs).logits[0]


def _randomized(model_class, config):
    torch.manual_seed(0)
    hf = model_class._from_config(config, attn_implementation="eager")
    for name, parameter in hf.named_parameters():
        is_norm = parameter.dim() == 1 and name.endswith("weight")
        parameter.data = 0.2 * torch.randn_like(parameter) + is_norm
    return hf


@functools.cache
def whisper(models):
    config = transformers.WhisperConfig(**_WHISPER)
    hf = _randomized(transformers.WhisperForConditionalGeneration, config)
    return Whisper(save(hf, models._folder / "whisper").path, hf)


@functools.cache
def qwen_asr(models):
    """It has its family's real processor."""
    if "qwen3_asr" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no qwen3_asr")
    words = transformers.Qwen2TokenizerFast(
        tokenizer_object=tokenizer()._tokenizer, eos_token="</s>", unk_token=None,
        pad_token="<zero>", extra_special_tokens=_AUDIO_TOKENS,
    )  # fmt: skip
    text = SIZES | HEAD | {"model_type": "qwen3", "vocab_size": len(words)}
    ids = {"audio_token_id": words.audio_token_id, "pad_token_id": 0, "eos_token_id": EOS}
    assert ids["audio_token_id"] == AUDIO
    config = transformers.Qwen3ASRConfig(text_config=text, audio_config=dict(_QWEN), **ids)
    hf = _randomized(transformers.Qwen3ASRForConditionalGeneration, config)
    path = save(hf, models._folder / "qwen3_asr").path
    extractor = transformers.Qwen3ASRFeatureExtractor(feature_size=BINS)
    transformers.Qwen3ASRProcessor(extractor, words, _CHAT).save_pretrained(path)
    return QwenASR(path, hf)


def as_qwen_first_saved_it(model):
    """The same Qwen3-ASR, with the config and the names of Qwen's first checkpoints."""
    folder = Path(shutil.copytree(model.path, f"{model.path}-first", dirs_exist_ok=True))
    inner = json.loads((folder / "config.json").read_text())
    inner["audio_config"]["model_type"] = "qwen3_asr_audio_encoder"
    axes = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = inner["text_config"]
    text |= {"rope_scaling": axes, "rope_theta": text.pop("rope_parameters")["rope_theta"]}
    outer = {"model_type": "qwen3_asr", "architectures": inner.pop("architectures")}
    (folder / "config.json").write_text(json.dumps(outer | {"thinker_config": inner}))
    weights = {
        "thinker."
        + name.removeprefix("model.")
        .replace("language_model.", "model.")
        .replace("multi_modal_projector.linear_", "audio_tower.proj"): each.clone()
        for name, each in model.hf.state_dict().items()
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return QwenASR(str(folder), model.hf)


@functools.cache
def spoken(text, voice="en-us"):
    """The samples of real speech, at RATE."""
    import soundfile
    import soxr

    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    made = subprocess.run(command, capture_output=True, check=True).stdout
    return soxr.resample(*soundfile.read(io.BytesIO(made), dtype="float32"), RATE)


def as_file(samples, kind="WAV", rate=RATE, channels=1):
    """At RATE, a WAV file has exactly these samples."""
    import soundfile
    import soxr

    samples = samples if rate == RATE else soxr.resample(samples, RATE, rate)
    subtype = "FLOAT" if (kind, rate) == ("WAV", RATE) else None
    soundfile.write(
        file := io.BytesIO(), np.stack([samples] * channels, 1), rate, subtype, format=kind
    )
    return file.getvalue()
