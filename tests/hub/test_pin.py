from argparse import Namespace
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import pin
from corpusmill.settings.params import load_params
from tests.helpers import GPT2_REVISION, ROOT
from tests.hub.repositories import parquet

DEMO = (ROOT / "recipes" / "demo.yaml").read_text()
MAIN, TAG, DIGITS = "a" * 40, "b" * 40, "1" * 40


@pytest.fixture(autouse=True)
def published(hub):
    for ref, commit in {"main": MAIN, "v1": TAG, "digits": DIGITS}.items():
        hub.publish("acme/web", {"train.parquet": parquet({"text": [ref]})}, ref=ref, commit=commit)


def with_hub(entries):
    return DEMO.replace("  hub: {}\n", f"  hub:\n{entries}\n")


def pinned(text, *, dry_run=False):
    Path("params.yaml").write_bytes(text.encode())
    pin.run(Namespace(dry_run=dry_run))
    return Path("params.yaml").read_bytes().decode()


@pytest.mark.parametrize(
    "save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["lf", "windows"]
)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "    a: {dataset: acme/web, revision: main}  # é main",
            f"    a: {{dataset: acme/web, revision: {MAIN}}}  # é main",
        ),
        (
            "    a:\n      revision: 'v1' # why\n      dataset: acme/web",
            f"    a:\n      revision: '{TAG}' # why\n      dataset: acme/web",
        ),
        ("    a: {dataset: acme/web}", f"    a: {{dataset: acme/web, revision: {MAIN}}}"),
        (
            "    a:\n      dataset: acme/web  # ours",
            f"    a:\n      dataset: acme/web  # ours\n      revision: {MAIN}",
        ),
        (
            "    a: {dataset: acme/web, revision: digits}",
            f"    a: {{dataset: acme/web, revision: '{DIGITS}'}}",
        ),
        (
            "    a: &a {dataset: acme/web, revision: &r v1}\n"
            "    b: {dataset: acme/web, revision: *r}\n"
            "    c: {<<: *a}",
            f"    a: &a {{dataset: acme/web, revision: {TAG}}}\n"
            f"    b: {{dataset: acme/web, revision: {TAG}}}\n"
            f"    c: {{<<: *a, revision: {TAG}}}",
        ),
    ],
    ids=["flow", "block", "flow default", "block default", "digits", "anchors"],
)
def test_only_the_revision_changes(before, after, save):
    assert pinned(save(with_hub(before))) == save(with_hub(after))


def test_tokenizers_are_pinned_too_and_a_second_run_changes_nothing(hub, capsys):
    hub.publish("openai-community/gpt2", {"config.json": b"{}"}, commit=GPT2_REVISION)
    assert pinned(DEMO.replace(GPT2_REVISION, "main")) == DEMO
    assert f"pretrained.gpt2.revision: main -> {GPT2_REVISION}" in capsys.readouterr().out
    hub.log.clear()
    assert pinned(DEMO) == DEMO
    assert hub.log == []


def test_a_dry_run_and_a_failure_leave_the_file():
    text = with_hub("    a: {dataset: acme/web}")
    assert pinned(text, dry_run=True) == text
    text = with_hub("    a: {dataset: acme/web}\n    b: {dataset: acme/web, revision: v9}")
    with pytest.raises(CorpusmillError, match=r"sources\.hub\.b\.revision is v9"):
        pinned(text)
    assert Path("params.yaml").read_text() == text


def test_warns_if_the_branch_has_moved_since_the_fetch(hub, fetch, capsys):
    fetch()
    moved = hub.publish("acme/web", {"train.parquet": parquet({"text": ["newer"]})})
    pin.run(Namespace(dry_run=False))
    assert load_params().sources.hub["web"].revision == moved
    assert f"web was fetched at {MAIN}" in capsys.readouterr().err
