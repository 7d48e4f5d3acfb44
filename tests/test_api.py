import re
import sys
from pathlib import Path

import pytest

import corpusmill
from tests.helpers import ROOT, reference_encoder, run, write_jsonl
from tests.released.frozen import unpack


def test_importing_the_package_imports_nothing_else():
    code = (
        "import sys, typing; before = set(sys.modules); import corpusmill; print(set(sys.modules) - before)"
    )
    assert run(ROOT, sys.executable, "-c", code).stdout.strip() == "{'corpusmill'}"


def test_every_name_is_in_the_docs():
    page = (ROOT / "docs/reference/custom.md").read_text()
    assert all(getattr(corpusmill, name) and re.search(rf"\b{name}\b", page) for name in corpusmill.__all__)


def test_read_needs_no_project_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    write_jsonl(Path("rows.jsonl"), [{"text": "One."}, {"text": " "}, {"messages": chat}])
    first, second = corpusmill.read("rows.jsonl")
    assert first == corpusmill.Document("One.", "rows.jsonl", 1)
    assert (second.line, [turn["content"] for turn in second.turns]) == (3, ["Hi", "Yo"])
    assert [each.text for each in corpusmill.read(".", max_documents=1)] == ["One."]
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


def test_read_refuses_a_mistake_in_its_own_terms(tmp_path):
    with pytest.raises(
        corpusmill.CorpusmillError, match=r"^corpusmill.read: text_feld .* Did you mean text_field"
    ):
        corpusmill.read(tmp_path, text_feld="a")
    with pytest.raises(corpusmill.CorpusmillError, match=r"^corpusmill.read.path .* no such file"):
        list(corpusmill.read(tmp_path / "absent"))


def test_a_project_gives_its_documents_tokenizers_and_verdict(tmp_path, gpt2):
    project, here = corpusmill.Project(unpack(tmp_path, gpt2)), Path.cwd()
    text = next(project.documents("tales")).text + " <|eos|> é"
    tokenizer = project.tokenizer("data/tokenizer")
    assert tokenizer.encode(text) == reference_encoder(tmp_path / "data/tokenizer")(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode_batch(iter([text])) == [tokenizer.encode(text)]
    with pytest.raises(corpusmill.CorpusmillError, match="-100 is no id"):
        tokenizer.decode([-100])
    with pytest.raises(corpusmill.CorpusmillError, match="Did you mean tales"):
        project.documents("tale")
    assert project.verify("corpus")
    (tmp_path / "data/corpus_300k.npz").write_text("damaged")
    verdict = project.verify("corpus")
    assert not verdict and verdict.failures[0].artifact == "corpus" and Path.cwd() == here
