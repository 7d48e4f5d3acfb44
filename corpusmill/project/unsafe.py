"""Name the values that earlier recipes wrote into params.yaml, and that are now known to do harm.

A safer default never reaches a value that is written out. Such a value may be the user's own choice by now,
so it is named and left as it is.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from corpusmill.core import layout
from corpusmill.project.editing import inline
from corpusmill.settings.artifacts import CommunicationSettings, SFTSettings, ShardSettings
from corpusmill.settings.base import Kind
from corpusmill.settings.inputs import ReadSettings
from corpusmill.settings.params import Entry, Params
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.sources import CuratedSource


class _Unsafe(NamedTuple):
    kind: type[Kind]
    setting: str
    is_harmful: Callable[[Any, Entry], bool]  # of the written value, in its entry
    harm: str
    remedy: str


def _is_chatml_for_a_published_model(template: str, entry: Entry) -> bool:
    published = map(layout.pretrained_path, entry.params.pretrained)
    tokenizers = [each.path for each in entry.inputs() if each.role == "tokenizer"]
    return template == "chatml" and any(path.is_relative_to(one) for one in published for path in tokenizers)


def _is_demo_text(source: str, entry: Entry) -> bool:
    local = entry.params.sources.local
    roots = entry.params.made_from(source) & local.keys()
    return any(path.is_relative_to(layout.DEMO) for name in roots for path, _ in local[name].each_path())


_UNSAFE = (
    _Unsafe(
        SFTSettings,
        "too_long",
        lambda value, _: value == "truncate",
        "cuts answers before their end marker, so a model learns not to stop",
        "Remove it, or set it to drop_turns (drop for preferences)",
    ),
    _Unsafe(
        SFTSettings,
        "split_by",
        lambda value, _: value == "chat",
        "can put one prompt in both the train and the validation split",
        "Set it to prompt",
    ),
    _Unsafe(
        SFTSettings,
        "template",
        _is_chatml_for_a_published_model,
        "overrides any template of the published tokenizer, so inference would differ from training",
        "Remove it, or set it to tokenizer",
    ),
    _Unsafe(
        CommunicationSettings,
        "min_chars",
        lambda value, _: value == 40,
        "drops every short chat",
        "Set it to 0",
    ),
    _Unsafe(
        ReadSettings,
        "secrets",
        lambda value, _: value == "keep",
        "lets keys and passwords into the training data",
        "Set it to drop",
    ),
    _Unsafe(
        ShardSettings,
        "validation_tokens",
        lambda value, _: value == 99_000_000,
        "sets aside over 400 MB of text, whose index takes gigabytes in every stage that keeps it out",
        "Set it to 11000000, which is enough for llm.c and modded-nanogpt",
    ),
    _Unsafe(
        CuratedSource,
        "c4",
        lambda value, entry: value == "fineweb" and "keep_code" not in entry.settings.model_fields_set,
        "strips indentation, short lines and paragraph breaks, and so corrupts code in the pages it keeps",
        "Add `keep_code: true` beside it, or `keep_code: false` for the rules as published",
    ),
    _Unsafe(
        SelectedSource,
        "like",
        lambda value, entry: (
            _is_demo_text(value, entry) and not _is_demo_text(entry.inputs()[0].value, entry)
        ),
        "selects your documents by their likeness to the demo's speeches",
        "Name a source of texts of the kind that you want, or remove the selection",
    ),
)


def unsafe_values(params: Params) -> Iterator[str]:
    """Yield each unsafe value that params.yaml writes out, with its key, its harm and its remedy."""
    for entry in params.entries():
        for row in _UNSAFE:
            if isinstance(entry.settings, row.kind) and row.setting in entry.settings.model_fields_set:
                value = getattr(entry.settings, row.setting)
                if value is not None and row.is_harmful(value, entry):
                    key = f"{entry.key}.{row.setting}"
                    yield f"params.yaml: {key} is {inline(value)}, which {row.harm}. {row.remedy}."
