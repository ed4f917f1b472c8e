"""Reads a model's config.json: the shapes that set its speed, and the layers that set the size of its KV."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kvrouter.errors import InputError
from kvrouter_loadtest.engine import MODELS, ModelProfile

MAX_FILE_BYTES = 1 << 24
MAX_LAYERS = 10_000
DTYPE_BYTES = {
    **dict.fromkeys(("fp32", "float32"), 4),
    **dict.fromkeys(("fp16", "float16", "half", "bf16", "bfloat16"), 2),
    **dict.fromkeys(("fp8", "float8", "fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "float8_e5m2", "int8"), 1),
}
_OLD_NAMES = {
    "n_layer": "num_hidden_layers",
    "num_layers": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "attention_head_dim": "head_dim",
    "kv_channels": "head_dim",
    "multi_query_group_num": "num_key_value_heads",
    "torch_dtype": "dtype",
}
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# Each marks layers whose KV follows rules of that family's own.
_UNREAD_KEYS = (
    "attn_layer_indices",
    "attn_layer_period",
    "block_configs",
    "compress_ratios",
    "hybrid_layer_pattern",
    "layers_block_type",
    "linear_attn_config",
    "num_kv_shared_layers",
)
# One layer in so many has full attention. Older files of these families leave that unsaid.
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_STATE = "linear_attention"
_LAYER_KINDS = {"attention": _FULL, "chunked_attention": _FULL, "mamba": _STATE, "conv": _STATE}


@dataclass(frozen=True, slots=True)
class KvLayer:
    values_per_token: int
    # How many of the latest tokens it keeps. None: all.
    window: int | None = None

    def values(self, tokens: int) -> int:
        return self.values_per_token * min(tokens, self.window or tokens)


class ModelConfig:
    """Methods raise InputError, naming the file and the key."""

    def __init__(self, source: str, fields: dict[str, Any]) -> None:
        self.source = source
        # A multimodal model nests its language model.
        for key in ("text_config", "llm_config", "language_config"):
            if isinstance(nested := fields.get(key), dict):
                fields = fields | {name: value for name, value in nested.items() if value is not None}
        fields = {name: value for name, value in fields.items() if value is not None}
        self.fields = {new: fields[old] for old, new in _OLD_NAMES.items() if old in fields} | fields

    @classmethod
    def read(cls, location: str) -> "ModelConfig":
        """From the file or its folder."""
        path = Path(location).expanduser()
        if path.is_dir():
            path /= "config.json"
        if not path.exists() and path.name != "config.json":
            raise InputError(f"{location} is neither a file nor a known model ({', '.join(MODELS)})")
        return cls(str(path), read_json_object(path))

    def number(self, key: str, default: int | None = None) -> int:
        value = self.fields.get(key, default)
        if value is None:
            raise InputError(f"{self.source} has no {key}")
        try:
            # Not strict, since other tools write whole numbers as 12.0 or as text.
            number = msgspec.convert(value, int, strict=False)
        except msgspec.ValidationError:
            number = 0
        if not 0 < number < 2**31:
            raise InputError(f"{self.source}: {key} is {value!r:.40}, not a whole number above 0")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.fields.get(key, default)
        try:
            return msgspec.convert(value, bool, strict=False)
        except msgspec.ValidationError:
            raise InputError(f"{self.source}: {key} is {value!r:.40}, not true or false") from None

    @property
    def dtype(self) -> str:
        """What vLLM keeps KV in by default. On a GPU it narrows a float32 model to 16 bits."""
        # Quantized weights alone leave the KV as it is.
        if isinstance(quantization := self.fields.get("quantization_config"), dict):
            scheme = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
            if str(scheme).lower() == "fp8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8):
                return "fp8"
        name = str(self.fields.get("dtype")).lower().removeprefix("torch.")
        if DTYPE_BYTES.get(name) == 2:
            return name
        return "float16"

    @property
    def kv_heads(self) -> int:
        if self.flag("new_decoder_architecture"):
            return self.number("num_kv_heads")
        if self.flag("multi_query"):
            return 1
        if "num_key_value_heads" in self.fields:
            return self.number("num_key_value_heads")
        return self.number("num_attention_heads")

    @property
    def head_dim(self) -> int:
        if "head_dim" in self.fields or str(self.fields.get("model_type")).startswith("gemma"):
            return self.number("head_dim", 256)
        return self.number("hidden_size") // self.number("num_attention_heads")

    def kv_layers(self) -> list[KvLayer]:
        """The layers that keep KV. Recurrent layers keep none."""
        for key in _UNREAD_KEYS:
            if self.fields.get(key):
                raise InputError(f"{self.source}: the KV of a model with {key} cannot be worked out")
        kinds = self._layer_kinds()
        if "kv_lora_rank" in self.fields:
            # MLA keeps one latent vector and one rotary key, whatever the number of heads.
            full = sliding = self.number("kv_lora_rank") + self.number("qk_rope_head_dim")
        else:
            full = sliding = self.kv_heads * (self.head_dim + self.number("v_head_dim", self.head_dim))
            if "global_head_dim" in self.fields:
                heads = self.number("num_global_key_value_heads", self.kv_heads)
                full = 2 * heads * self.number("global_head_dim")
        layers = []
        for kind in kinds:
            if kind == _SLIDING:
                layers.append(KvLayer(sliding, self.number("sliding_window")))
            elif kind == _FULL:
                layers.append(KvLayer(full))
        return layers

    def _layer_kinds(self) -> list[str]:
        fields = self.fields
        layers = self.number("num_hidden_layers")
        if layers > MAX_LAYERS:
            raise InputError(f"{self.source}: num_hidden_layers is over {MAX_LAYERS:,}")
        if isinstance(listed := fields.get("layer_types"), list):
            kinds = [_LAYER_KINDS.get(str(kind), str(kind)) for kind in listed[:layers]]
            if unknown := set(kinds) - {_FULL, _SLIDING, _STATE}:
                raise InputError(f"{self.source}: the KV of {min(unknown):.40} layers cannot be worked out")
            return kinds
        if isinstance(pattern := fields.get("hybrid_override_pattern"), str):
            return [_FULL if letter == "*" else _STATE for letter in pattern[:layers]]
        if "full_attention_interval" in fields:
            return _interleaved(_STATE, self.number("full_attention_interval"), layers)
        if fields.get("sliding_window") and self.flag("use_sliding_window", True):
            usual = _FULL_ATTENTION_PERIODS.get(str(fields.get("model_type")), layers + 1)
            return _interleaved(_SLIDING, self.number("sliding_window_pattern", usual), layers)
        return [_FULL] * layers

    def profile(self) -> ModelProfile:
        """Only for a model whose speed follows from its shapes."""
        if trait := self._untimed_trait():
            raise InputError(
                f"{self.source}: the timing model does not cover {trait}. "
                "Run `kvrouter calibrate URL` on a worker that serves this model, and pass its --profile."
            )
        path = Path(self.source).absolute()
        name = hub_id = path.stem
        if path.name == "config.json":
            name = path.parent.name
            hub_id = str(path.parent)
        return ModelProfile(
            name=name,
            hub_id=hub_id,
            layers=self.number("num_hidden_layers"),
            hidden_size=self.number("hidden_size"),
            intermediate_size=self.number("intermediate_size"),
            heads=self.number("num_attention_heads"),
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            vocab_size=self.number("vocab_size"),
            max_model_len=self.number("max_position_embeddings"),
            tied_embeddings=self.flag("tie_word_embeddings"),
        )

    def _untimed_trait(self) -> str | None:
        if any(self.fields.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS):
            return "a mixture of experts"
        if "kv_lora_rank" in self.fields:
            return "latent attention (MLA)"
        if self.fields.get("quantization_config"):
            return "quantized weights"
        if any(map(self.fields.get, _UNREAD_KEYS)) or _STATE in self._layer_kinds():
            return "hybrid layers"
        windows = [layer.window for layer in self.kv_layers() if layer.window]
        if windows and min(windows) < self.number("max_position_embeddings"):
            return "sliding-window attention"
        return None


def _interleaved(kind: str, period: int, layers: int) -> list[str]:
    """Layers of that kind, of which the last in each period has full attention instead."""
    return [kind if number % period else _FULL for number in range(1, layers + 1)]


def known_model(name: str) -> ModelProfile | None:
    """By profile name or hub id, in any letter case."""
    wanted = name.lower().removesuffix("-instruct").replace("meta-llama-", "llama-")
    for model in MODELS.values():
        if wanted in (model.name.lower(), model.hub_id.lower().removesuffix("-instruct")):
            return model
    return None


def config_of(name_or_path: str) -> ModelConfig:
    model = known_model(name_or_path)
    if not model:
        return ModelConfig.read(name_or_path)
    fields = {"num_hidden_layers": model.layers, "num_key_value_heads": model.kv_heads}
    return ModelConfig(model.name, {**fields, "head_dim": model.head_dim, "dtype": "bfloat16"})


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB: is it the right file?")
        # Python's reader, because it takes a BOM, UTF-16 and the `Infinity` that some configs hold.
        value = json.loads(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path}: its JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return value
