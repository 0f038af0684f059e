"""A backbone with a scalar head, and the Hugging Face folder that it is saved as."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING

from greenroom.models.loading import quiet_transformers


class ValueModel(nn.Module):
    def __init__(self, backbone: Any, head: nn.Linear) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, input_ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
        """At each position, the value of the tokens up to and including it."""
        return self.head(self.backbone(input_ids=input_ids, **inputs).last_hidden_state).squeeze(-1)

    def save_pretrained(self, folder: str | Path, state_dict: Mapping[str, torch.Tensor] | None = None) -> None:
        """Save as a token classifier with one label. A `state_dict` with this module's keys replaces its weights."""
        with quiet_transformers():
            writer, prefixes = self._writer()
            renamed = {}
            for key, tensor in (self.state_dict() if state_dict is None else state_dict).items():
                part, _, name = key.partition(".")
                renamed[prefixes[part] + name] = tensor
            writer.save_pretrained(folder, state_dict=renamed)

    def _writer(self) -> tuple[Any, dict[str, str]]:
        """An empty model of the class that the folder is for, and its names for our two parts."""
        config = copy.deepcopy(self.backbone.config)
        config._attn_implementation = "eager"  # one that every family accepts; it isn't saved
        config.update({"problem_type": None, "classifier_dropout": 0.0, "token_classification_bias": True})
        config.num_labels = 1
        with torch.device("meta"):
            if type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
                return type(self.backbone)(config), {"backbone": "", "head": "score."}
            writer = MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)](config)
        head = "classifier." if hasattr(writer, "classifier") else "score."
        return writer, {"backbone": f"{writer.base_model_prefix}.", "head": head}
