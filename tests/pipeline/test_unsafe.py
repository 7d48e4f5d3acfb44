"""The unsafe values that `upgrade` names."""

import json

import pytest

from corpusmill.project.unsafe import unsafe_values
from corpusmill.settings.params import parse_params

LOCAL = {"text": {"path": "text"}, "speeches": {"path": "data/demo/speeches.jsonl"}}
CHATS = {"sources": {"text": 1}}


def selection(source, like):
    return {"sources": {"local": LOCAL, "selected": {"best": {"source": source, "like": like, "keep": 0.5}}}}


def cleaning(**rules):
    return {"sources": {"local": LOCAL, "curated": {"a": {"source": "text", **rules}}}}


def named(sections):
    settings = {"sources": {"local": LOCAL}, "pretrained": {"model": {"repo": "acme/model"}}} | sections
    return [line.split()[1] for line in unsafe_values(parse_params(json.dumps(settings)))]


@pytest.mark.parametrize(
    ("sections", "keys"),
    [
        ({"sft": CHATS}, []),
        ({"sft": CHATS | {"too_long": "truncate", "split_by": "chat"}}, ["sft.too_long", "sft.split_by"]),
        ({"sft": CHATS | {"too_long": "drop", "split_by": "prompt", "template": "chatml"}}, []),
        (
            {"chat_sets": {"a": CHATS | {"template": "chatml", "tokenizer": "data/pretrained/model"}}},
            ["chat_sets.a.template"],
        ),
        ({"communication": CHATS | {"min_chars": 40}}, ["communication.min_chars"]),
        ({"communication": CHATS | {"min_chars": 200}}, []),
        ({"sources": {"hub": {"web": {"dataset": "a/b", "secrets": "keep"}}}}, ["sources.hub.web.secrets"]),
        (
            {"shards": {"a": {"source": "text", "validation_tokens": 99_000_000}}},
            ["shards.a.validation_tokens"],
        ),
        (cleaning(c4="fineweb"), ["sources.curated.a.c4"]),
        (cleaning(c4="fineweb", keep_code=False), []),
        (selection("text", like="speeches"), ["sources.selected.best.like"]),
        (selection("speeches", like="text"), []),
    ],
)
def test_only_harmful_values_that_are_written_out_are_named(sections, keys):
    assert named(sections) == keys
