"""The files in which sentence-transformers says what follows a model's last layer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.safetensors import open_folder
from glisk.errors import ModelError
from glisk.utils.types import Floats, Json

KINDS = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout", "LogitScore")
OLDER_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


class Dense(NamedTuple):
    """A small linear layer that follows pooling."""

    weight: Floats  # [outputs, inputs]
    bias: Floats | float = 0
    has_tanh: bool = False


@dataclass(frozen=True)
class SentenceModules:
    """A checkpoint's sentence-transformers modules. It is empty if there are no such files."""

    configs: Sequence[tuple[str, str, Json]] = ()  # Each module's kind, folder and settings.
    settings: Json = field(default_factory=dict)  # Of the transformer, and of the whole.

    def config(self, kind: str) -> Json | None:
        return next((config for own, _, config in self.configs if own == kind), None)

    @property
    def modes(self) -> list[str]:
        """The ways of pooling whose results are joined."""
        config = self.config("Pooling") or {}
        if listed := config.get("pooling_mode"):
            return [listed] if isinstance(listed, str) else list(listed)
        older = (key.removeprefix("pooling_mode_") for key in config if config[key] is True)
        return [OLDER_MODES.get(mode, mode) for mode in older if mode != "include_prompt"]

    @property
    def default_prompt(self) -> str:
        prompts = self.settings.get("prompts") or {}
        return str(prompts.get(self.settings.get("default_prompt_name"), ""))

    def dense_layers(self, checkpoint: Checkpoint) -> list[Dense]:
        layers = []
        for folder, config in ((f, c) for kind, f, c in self.configs if kind == "Dense"):
            activation = config["activation_function"].rpartition(".")[2]
            if activation not in ("Tanh", "Identity") or config.get("use_residual"):
                raise ModelError(f"the module {folder} is not supported: it is no plain Dense")
            tensors = open_folder(checkpoint.path / folder, {})
            shape = config["out_features"], config["in_features"]
            weight = tensors.take("linear.weight", *shape).floats()
            bias = tensors.take("linear.bias", shape[0]).floats() if config["bias"] else 0
            layers.append(Dense(weight, bias, activation == "Tanh"))
        return layers


def read_modules(checkpoint: Checkpoint) -> SentenceModules:
    configs = []
    for module in json.loads(checkpoint.text("modules.json") or "[]"):
        kind = module["type"].rpartition(".")[2]
        if kind not in KINDS:
            raise ModelError(f"the sentence-transformers module {kind} is not supported")
        needed = kind in ("Pooling", "Dense", "LogitScore")
        config = checkpoint.json(f"{module['path']}/config.json", required=True) if needed else {}
        configs.append((kind, module["path"], config))
    names = "sentence_bert_config.json", "config_sentence_transformers.json"
    return SentenceModules(configs, checkpoint.json(names[0]) | checkpoint.json(names[1]))
