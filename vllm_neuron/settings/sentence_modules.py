"""Reads the files that sentence-transformers saves beside a model, in its old and new layouts.

Release 5.4 moved the modules' classes, and replaced a switch for each pooling mode with one name.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from vllm_neuron.errors import UnsupportedError

OVERRIDES_KEY = "sentence_transformers"  # Under this key, hf_overrides replace saved settings.
# The pooling modes that we apply, with the switch that stands for each in the old layout.
MODES = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_LIBRARY = "sentence_transformers."
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"


@dataclass(frozen=True)
class Module:
    kind: str  # The name of its class, which is the full name unless the library has that class.
    folder: str
    settings: dict[str, Any]

    @property
    def activation(self) -> str:
        """The name of a Dense module's activation, with the default of sentence-transformers."""
        return str(self.settings.get("activation_function") or "torch.nn.modules.activation.Tanh")


def listed(model_config: Any) -> list[Module]:
    """Returns the checkpoint's modules in order, or none if it has no modules.json."""
    modules = []
    for entry in _read(model_config, "modules.json", list):
        kind, folder = _kind(entry), entry.get("path", "")
        has_settings = kind in ("Pooling", "Dense", "Normalize")
        settings = _read(model_config, f"{folder}/config.json", dict) if has_settings else {}
        modules.append(Module(kind, folder, settings))
    return modules


def settings(model_config: Any) -> dict[str, Any]:
    """Returns the settings of the whole model and of its Transformer module, with the user's."""
    saved: dict[str, Any] = {}
    if _read(model_config, "modules.json", list):  # Without it, the library reads neither file.
        files = (_read(model_config, f"sentence_{each}_config.json", dict) for each in _FAMILIES)
        saved = next(filter(None, files), {})
        saved |= _read(model_config, "config_sentence_transformers.json", dict)
    return saved | dict((model_config.hf_overrides or {}).get(OVERRIDES_KEY) or {})


def longest_text(model_config: Any) -> int | None:
    """Returns the length at which the library cuts a text, or None if it did not save the model."""
    if not _read(model_config, "modules.json", list):
        return None
    saved = settings(model_config)
    lengths = (
        ((saved.get("processing_kwargs") or {}).get("text") or {}).get("max_length"),
        saved.get("max_seq_length"),
        _read(model_config, "tokenizer_config.json", dict).get("model_max_length"),
    )
    return next((int(each) for each in lengths if each), None)


def pooling_modes(pooling: dict[str, Any]) -> list[str]:
    """Returns the modes in a Pooling module's settings. Their vectors are joined end to end."""
    if (named := pooling.get("pooling_mode")) is not None:
        return [str(each) for each in (named if isinstance(named, list) else [named])]
    names = {switch: mode for mode, switch in MODES.items()}
    switches = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    return [names.get(each, each.removeprefix("pooling_mode_")) for each in switches] or ["mean"]


def in_old_layout(name: str, content: Any) -> Any:
    """Returns the content of one of the model's files, in a form that every vLLM reads."""
    if name == "modules.json" and isinstance(content, list):
        entries = []
        for index, entry in enumerate(content):
            kind, later = _kind(entry), map(_kind, content[index + 1 :])
            if kind == "Normalize" and "Dense" in later:
                continue  # vLLM would take it for the last step, wherever it stands.
            is_read = kind in ("Pooling", "Dense", "Normalize")
            entries.append(entry | {"type": f"{_LIBRARY}models.{kind}"} if is_read else entry)
        return entries
    if name.endswith("/config.json") and isinstance(content, dict):
        is_pooling = any("pooling_mode" in key or "embedding_dimension" in key for key in content)
        if is_pooling and (mode := pooling_modes(content)[:1]) and mode[0] in MODES:
            return {MODES[mode[0]]: True}
    return content


def fetch(model_config: Any, name: str) -> Path | None:
    """Returns one of the model's files, downloaded if need be, or None if it has no such file."""
    model, revision, token = model_config.model, model_config.revision, model_config.hf_token
    if Path(model).exists():
        return file if (file := Path(model, name)).is_file() else None
    cached = huggingface_hub.try_to_load_from_cache(model, name, revision=revision)
    if name == "modules.json":  # vLLM has downloaded it if there is one, so the hub is not asked.
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, token=token))
    except (EntryNotFoundError, OSError) as error:
        # The cache also remembers that a file does not exist, and a mirror may say so with a bare
        # status, which the library reports as a failed connection.
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        is_absent = any(getattr(each, "status_code", 0) in (403, 404) for each in responses)
        if is_absent or cached is not None or huggingface_hub.constants.HF_HUB_OFFLINE:
            return None
        raise UnsupportedError(
            f"The hub did not say whether {model_config.model} has {name}, which may change its "
            f"answers ({type(error).__name__}). Try again, or name a local folder."
        ) from error


def _kind(entry: dict[str, Any]) -> str:
    name = str(entry.get("type"))
    return name.rpartition(".")[2] if name.startswith(_LIBRARY) else name


def _read(model_config: Any, name: str, kind: type) -> Any:
    """Returns a file's list or dictionary, which is empty if there is no such file."""
    if not (file := fetch(model_config, name)):
        return kind()
    try:
        content = json.loads(file.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, kind):
        raise UnsupportedError(
            f"The {name} of {model_config.model} is not as sentence-transformers writes it, so "
            "download or save the model again."
        )
    return content
