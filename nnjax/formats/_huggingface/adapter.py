"""A PEFT adapter, which is merged into its base model's tensors as they are read."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from nnjax.errors import CheckpointError, InputError
from nnjax.formats._huggingface.files import ADAPTER, Folder
from nnjax.formats._huggingface.stored import SafeTensor, catalogue
from nnjax.formats.families.family import Family, require_values
from nnjax.formats.leaves import Tensor

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# Variants that compute something else than `weight + scale * B @ A`.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_dora", "use_qalora"),
)
# Any other way to start the factors also changes the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_settings(files: Folder) -> dict[str, Any]:
    """Those of an adapter that can be merged."""
    settings = files.json(ADAPTER)
    try:
        require_values(settings, peft_type="LORA")
        require_values(
            {name: settings.get(name) or None for name in _VARIANTS}, **dict.fromkeys(_VARIANTS)
        )
        if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            require_values({"init_lora_weights": start}, init_lora_weights=True)
    except InputError as error:
        raise InputError(
            f"in its PEFT adapter, {error} Or merge the adapter with PEFT's merge_and_unload."
        ) from None
    return settings


class Adapter:
    """LoRA's factors, and the tensors that were trained whole, by their base tensor's name."""

    def __init__(self, files: Folder, family: Family) -> None:
        self._name = f"The adapter {files.name}"
        self._settings = read_settings(files)
        self._factors: dict[str, dict[str, SafeTensor]] = {}
        self._whole: dict[str, SafeTensor] = {}
        for key, tensor in catalogue(files, [WEIGHTS]).items():
            key = key.removeprefix(PREFIX).replace(".base_layer.", ".")
            if factor := _FACTOR.fullmatch(key):
                module, which = factor.groups()
                pair = self._factors.setdefault(f"{family.plain_name(module)}.weight", {})
                pair[which] = tensor
            else:
                self._whole[family.plain_name(key)] = tensor

    def changes(self, name: str) -> bool:
        """Whether it changes the tensor of this plain name."""
        return name in self._factors or name in self._whole

    def replace(self, stored: dict[str, SafeTensor]) -> dict[str, SafeTensor]:
        """The base model's tensors, with those that the adapter holds whole."""
        for name, factors in self._factors.items():
            if name not in stored or not _fit(factors, stored[name].shape):
                raise CheckpointError(
                    f"{self._name} has factors for {name!r} that do not fit its base model. "
                    "Check that it was trained from that model."
                )
        return stored | self._whole

    def reader(self, stored: dict[str, SafeTensor]) -> Callable[[Tensor], np.ndarray]:
        def read(part: Tensor) -> np.ndarray:
            tensor = stored[part.name].read()
            if part.name not in self._factors:
                return tensor
            a, b = (self._factors[part.name][which] for which in "AB")
            change = b.read() @ a.read()  # [outputs, inputs]
            change *= self._scale(a.key, rank=a.shape[0])
            return tensor + (change if part.transposed else change.T)

        return read

    def _scale(self, key: str, rank: int) -> float:
        module = key.removeprefix(PREFIX).partition(".lora_")[0]
        alpha = self._settings.get("lora_alpha", 8)
        for pattern, own in (self._settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own
                break
        return float(alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank))


def _fit(factors: dict[str, SafeTensor], shape: tuple[int, ...]) -> bool:
    match [factors[which].shape for which in sorted(factors)]:
        case [(rank, inputs), (outputs, same)]:
            return 0 < rank == same and sorted(shape) == sorted((inputs, outputs))
    return False
