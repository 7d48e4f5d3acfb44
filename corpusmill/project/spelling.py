"""Spell out one of our stages as DVC would, with its `foreach` and each `${...}`, without importing DVC."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from corpusmill.core import layout
from corpusmill.project.dvc_yaml import body_of
from corpusmill.project.editing import load
from corpusmill.project.lock import setting_at
from corpusmill.project.stanzas import Stanza, stanza_of
from corpusmill.settings.params import parse_params

_LOOK_UP = re.compile(r"\$\{([^}]+)\}")


class SpelledStage(NamedTuple):
    """What a stage runs, reads and writes."""

    command: str
    deps: list[Path]
    keys: list[tuple[Path, str]]  # each with its file
    outs: list[Path]


def spelled_out(settings: bytes, address: str) -> SpelledStage | None:
    """Return the stage with an address such as `ingest@web`, if this params.yaml gives it."""
    script, _, name = address.partition("@")
    stanza, values = _stanza_and_values(settings, script)
    if not stanza:
        return None
    items = stanza.get("foreach")
    if isinstance(items, str):
        items = setting_at(values, items[2:-1])
    if items is not None:
        if name not in items:
            return None
        values = values | {"key": name, "item": items[name]}

    def spelled(text: str) -> str:
        def value(found: re.Match[str]) -> str:
            key, _, index = found[1].removesuffix("]").partition("[")
            setting = setting_at(values, key)
            if isinstance(setting, dict):  # In a command, DVC writes a mapping as options.
                return " ".join(f"--{option} {number}" for option, number in setting.items())
            # Only the lists of our own `foreach` hold further look-ups.
            return spelled(setting[int(index)]) if index else str(setting)

        return _LOOK_UP.sub(value, text)

    def paths(*parts: str) -> list[Path]:
        listed = (each for part in parts for each in body.get(part, []))
        return [Path(spelled(each if isinstance(each, str) else next(iter(each)))) for each in listed]

    body = body_of(stanza)
    files = [each if isinstance(each, dict) else {layout.PARAMS: [each]} for each in body.get("params", [])]
    keys = {(Path(file), spelled(key)) for each in files for file, keys in each.items() for key in keys}
    return SpelledStage(
        spelled(body["cmd"]), sorted({*paths("deps")}), sorted(keys), paths("outs", "metrics", "plots")
    )


@lru_cache(32)
def _stanza_and_values(content: bytes, script: str) -> tuple[Stanza | None, Any]:
    return stanza_of(parse_params(content), script), load(content.decode())
