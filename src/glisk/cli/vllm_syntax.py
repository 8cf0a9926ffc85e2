"""Turns vLLM's other ways of giving flags into those that argparse reads."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from glisk.config.checks import count
from glisk.errors import InputError, one_line

ON_BY_DEFAULT = ("enable-prefix-caching", "speculation")


def normalise_argv(
    argv: Sequence[str], flags: Collection[str], json_flags: Collection[str]
) -> list[str]:
    """Turns underscores into dashes, and `--flag.a.b VALUE` into `--flag '{"a": {"b": VALUE}}'`.

    Only a word that names one of `flags` changes, since any other may be the user's own text.
    """
    words = iter(argv)
    plain = []
    nested: dict[str, dict[str, Any]] = {}
    rest: list[str] = []
    for word in words:
        if word == "--":
            rest = [word, *words]
            break
        name, equals, value = word.partition("=")
        flag, *keys = name.split(".")
        flag = flag.replace("_", "-")
        if flag not in flags or name.split() != [name]:
            plain.append(word)
        elif flag in json_flags and keys:
            target = nested.setdefault(flag, {})
            for key in keys[:-1]:
                target = target.setdefault(key, {})
            target[keys[-1]] = _key_value(value if equals else next(words, ""))
        else:
            plain.append(word if keys else flag + equals + value)
    return [*plain, *(f"{flag}={json.dumps(value)}" for flag, value in nested.items()), *rest]


def _key_value(text: str) -> object:
    """Reads JSON, a count, or else text."""
    for read in (json.loads, count):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def key_values(text: str) -> dict[str, Any]:
    """Reads a JSON object, or the older `image=4,video=1`."""
    if text.lstrip().startswith("{"):
        return dict(json.loads(text))
    pairs = (pair.split("=") for pair in text.split(","))
    return {key.strip(): _key_value(value) for key, value in pairs}


def read_config(path: str) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must map flags to their values")
    return content


def models_in(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Takes `models` out of a config, and returns the flags of each."""
    listed = config.pop("models", None) or []
    entries: list[Any] = listed if isinstance(listed, list) else [None]
    models: list[Any] = [{"model": each} if isinstance(each, str) else each for each in entries]
    if not all(isinstance(each, dict) and each.get("model") for each in models):
        raise InputError("models in --config must list names, or flags among which is model")
    return models


def config_words(content: Mapping[str, Any]) -> list[str]:
    """Returns a config's flags as they would be typed."""
    words = []
    for key, value in content.items():
        name = str(key).replace("_", "-")
        if value is True:
            words.append(f"--{name}")
        elif value is False:
            words += [f"--no-{name}"] if name in ON_BY_DEFAULT else []
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words.append(
                f"--{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}"
            )
    return words
