from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.settings.params import load_params, parse_params
from stages import check
from tests.helpers import ROOT, write_params

DEMO = (ROOT / "recipes" / "demo.yaml").read_text()


@pytest.fixture
def checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("corpusmill", "stages", "docs", "README.md"):
        Path(name).touch()
    return tmp_path / "data" / "checked"


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid(recipe, checked):
    Path("params.yaml").write_bytes(recipe.read_bytes())
    check.main()
    assert checked.exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("corpus.row", 5, "corpus.row is not a setting. Did you mean rows?"),
        (
            "sources.local.speeches.shuffle.sed",
            1,
            "speeches.shuffle.sed is not a setting. Did you mean seed?",
        ),
        ("sources.local.chats.pth", "x", "sources.local.chats.pth is not a setting. Did you mean path?"),
        ("windows.source", "speech", "windows.source names 'speech', which is not under `sources`. Did you"),
        ("quality.sources.paper", 1, "quality.sources.paper names 'paper'"),
        ("vocab_bundle.pair_prior_clip", 0, "vocab_bundle.pair_prior_clip is 0. Set it above 0."),
        ("sft.sources.chats", -1, "sft.sources.chats is -1. Set it to 0 or more."),
        (
            "sources.hub.chats",
            {"dataset": "a/b"},
            "sources.local.chats has the same name as sources.hub.chats",
        ),
        (
            "tokenizer.vocab_size",
            100,
            "tokenizer.vocab_size is 100, but the 256 bytes and the special tokens need 262",
        ),
        ("vocab_bundle.vocab_size", 50, "vocab_bundle.vocab_size is 50, but the fixed alphabet needs 61."),
        ("tokenizer.special_tokens", ["<|unk|>", "PAD"], "ordinary text could encode to 'PAD'"),
        ("corpus.rows", True, "corpus.rows is true. Set it to a whole number"),
        ("corpus.rows", 1.5, "corpus.rows is 1.5. Set it to a whole number"),
        ("corpus.rows", 10, "Raise it, or lower holdout.train_rows."),
        ("quality.shuffle", "yes", "Set it to 'documents', 'none' or 'tokens'."),
        ("quality.tokenizer", "data/tokenizer", "Set it to data/pretrained/gpt2."),
        ("sources.local.a;b", {"path": "x"}, "Rename it."),
        ("sources.local.chats.path", ".", "Name a file or a subfolder"),
        ("sources.local.chats.path", "nowhere", "sources.local.chats.path is nowhere, which does not exist."),
        (
            "windows.tokenizer",
            "data/pretrained/gpt3",
            "windows.tokenizer is data/pretrained/gpt3, which does not",
        ),
        ("corpus.test_split", "mine.npz", "corpus.test_split is mine.npz, which does not exist."),
    ],
)
def test_a_mistake_gets_its_key_and_its_fix(checked, key, value, message):
    write_params(Path(), {key: value})
    with pytest.raises(CorpusmillError) as refusal:
        check.main()
    assert message in str(refusal.value)
    assert not checked.exists()


@pytest.mark.parametrize(("written", "read"), [("1e8", 100000000), ("010", 10), ("1_000", 1000)])
def test_numbers_read_as_dvc_reads_them(written, read):
    params = parse_params(DEMO.replace("bpe_train_chars: null", f"bpe_train_chars: {written}"))
    assert repr(params.vocab_bundle.bpe_train_chars) == repr(read)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    assert parse_params(DEMO.replace("\n", "\r\n").encode(encoding)) == parse_params(DEMO)


@pytest.mark.parametrize("content", ["a: [", "", "- 1", "a: 1\na: 2", "a: 2020-13-45"])
def test_broken_yaml_is_a_clear_error(content):
    with pytest.raises(CorpusmillError, match=r"^params\.yaml: "):
        parse_params(content)


def test_outside_a_project_the_error_says_so(tmp_path):
    with pytest.raises(CorpusmillError, match="root of a corpusmill project"):
        load_params(tmp_path / "params.yaml")
