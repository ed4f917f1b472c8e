"""Reads the YAML config file, and holds its keys against the settings."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from msgspec import inspect

from kvrouter.config.settings import Settings
from kvrouter.errors import InputError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would let a repeated key quietly replace the first."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_file(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # Not str(error), which quotes the line, and with it perhaps a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16") from None
    if not isinstance(document, dict | None):
        raise InputError(f"{path} must hold `key: value` lines")
    try:
        values: dict[str, Any] = _normalized(document or {}, inspect.type_info(Settings), "")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def _normalized(value: Any, kind: inspect.Type, where: str) -> Any:
    """Keys may be spelled as flags are, and in any case. An empty value is no value."""
    match kind:
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, *_)):
            return _normalized(value, inner, where)
        case inspect.ListType(item_type=item):
            values = value if isinstance(value, list) else [value]
            return [_normalized(entry, item, where) for entry in values]
        case inspect.DictType(value_type=inspect.StructType() as item) if isinstance(value, dict):
            return {
                str(name): _normalized(entry or {}, item, f"{where}{name}.") for name, entry in value.items()
            }
        case inspect.StrType() if type(value) is int:
            return str(value)
        case inspect.EnumType() if isinstance(value, str):
            return value.lower()
        case inspect.StructType(fields=fields) if isinstance(value, dict):
            return _fields(value, {field.name: field.type for field in fields}, where)
    return value


def _fields(mapping: dict[Any, Any], kinds: dict[str, inspect.Type], where: str) -> dict[str, Any]:
    values = {}
    for spelled, value in mapping.items():
        key = str(spelled).lower().replace("-", "_")
        if key not in kinds:
            nearest = get_close_matches(key, kinds, n=1, cutoff=0)[0]
            raise InputError(f"unknown key '{where}{spelled}'; did you mean '{where}{nearest}'?")
        if key in values:
            raise InputError(f"'{where}{key}' is given twice")
        if value is not None:
            values[key] = _normalized(value, kinds[key], f"{where}{key}.")
    return values
