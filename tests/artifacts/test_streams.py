import os
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch

from corpusmill.core.documents import WHOLE_FILE, Tally, documents
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import read_origins
from corpusmill.core.snapshots import write_snapshot
from stages import communication, held_out, quality
from tests.helpers import make_snapshot, read_metrics, reference_encoder, write_params

END = 50256
CODE = "print('<|endoftext|>')\n"


@pytest.fixture
def build(workspace, prose, small_pieces):
    make_snapshot(Path("data/raw/chats"), ["x" * 39, "é" * 40, prose[0], "é" * 40])
    make_snapshot(Path("data/raw/speeches"), prose[:60])
    code = documents([CODE, "A row."], "src/a.py", [WHOLE_FILE, 7])
    write_snapshot(Path("data/raw/package"), [code], tally=Tally(read=2), about={}, setting="package")

    def build(changes=None):
        settings = {"quality.sources": {"package": 3}, "communication.min_chars": 40}
        write_params(workspace, settings | (changes or {}))
        if "held_out" in (changes or {}):
            held_out.main()
        communication.main()
        quality.main()
        streams = [
            torch.load(f"data/{name}_corpus.pt", weights_only=True) for name in ("communication", "quality")
        ]
        assert {(stream.dtype, stream.ndim) for stream in streams} == {(torch.int32, 1)}
        return [stream.tolist() for stream in streams]

    return build


@pytest.fixture(scope="module")
def stream_of(gpt2):
    encode = reference_encoder(gpt2)
    return lambda texts: [token for text in texts for token in [*encode(text), END]]


def split(stream):
    return " ".join(map(str, [*stream, ""])).split(f"{END} ")


def test_both_streams_equal_tokenizers_on_whole_documents(build, stream_of, prose):
    base, mixed = build({"quality.shuffle": "none", "communication.sources": {"chats": 2, "speeches": 1}})
    assert base == stream_of(["é" * 40, prose[0]] * 2 + prose[1:60])
    assert mixed == base + stream_of([f"\n\n# === FILE: src/a.py ===\n\n{CODE}", "A row."] * 3)
    metrics = read_metrics("communication")
    assert metrics["sources"]["chats"]["dropped"] == {"duplicate": 1, "too_short": 1}
    assert metrics["sources"]["speeches"]["dropped"] == {"duplicate": 1}
    assert sum(source["tokens"] for source in metrics["sources"].values()) == metrics["tokens"] == len(base)


def test_max_chars_cuts_each_document(build, stream_of, prose):
    base, _ = build({"communication.max_chars": 100})
    assert base == stream_of(["é" * 40, *(text[:100] for text in prose[:60])])


def test_shuffling_keeps_documents_whole_and_traceable(build, stream_of, prose):
    _, plain = build({"quality.shuffle": "none"})
    _, other_seed = build({"quality.seed": 1})
    _, shuffled = build()
    assert plain != shuffled != other_seed
    assert Counter(split(shuffled)) == Counter(split(plain))
    start = 0
    for origin in read_origins(Path("data/origins/quality_corpus.parquet"))[0].to_pylist():
        if origin["source"] == "speeches":
            assert shuffled[start : start + origin["tokens"]] == stream_of([prose[origin["line"] - 1]])
        start += origin["tokens"]
    assert start == len(shuffled)


def test_shuffling_tokens_is_randperm_and_warns(build, capsys):
    _, plain = build({"quality.shuffle": "none"})
    _, shuffled = build({"quality.shuffle": "tokens", "quality.seed": 7})
    order = torch.randperm(len(plain), generator=torch.Generator().manual_seed(7))
    assert shuffled == torch.tensor(plain)[order].tolist()
    assert "destroys the text" in capsys.readouterr().err


def test_a_base_without_end_ids_is_shuffled_in_long_blocks(build):
    torch.save(torch.arange(50_000), "base.pt")
    _, mixed = build({"quality.base": "base.pt", "quality.sources": {"package": 0}})
    assert mixed != sorted(mixed) == list(range(50_000))
    assert int((torch.tensor(mixed).diff() != 1).sum()) <= 50_000 // 8192


def test_an_unfinished_last_document_runs_into_no_other(build):
    torch.save(torch.tensor([1, 2, END, 3, END, 4, 5], dtype=torch.int64), "base.pt")
    assert build({"quality.base": "base.pt"})[1][-3:] == [END, 4, 5]


def test_held_out_text_leaves_the_sources_the_cut_texts_and_the_users_own_base(build, stream_of, prose):
    long = " ".join(prose[100:106])
    make_snapshot(Path("data/raw/readme"), [long, prose[0]])
    make_snapshot(Path("data/raw/chats"), [" ".join([long[:500], *prose[110:114]]), prose[0], prose[1]])
    torch.save(torch.tensor(stream_of([prose[2], prose[0], prose[3]])), "base.pt")
    changes = {
        "held_out": {"readme": 2},
        "communication.sources": {"chats": 1},
        "communication.max_chars": 600,
    }
    changes |= {"quality.base": "base.pt", "quality.sources": {"speeches": 1}, "quality.shuffle": "none"}
    assert build(changes) == [stream_of([prose[1][:600]]), stream_of([*prose[2:4], *prose[1:60]])]
    assert read_metrics("communication")["sources"]["chats"]["dropped"] == {"held_out": 1, "near_held_out": 1}
    metrics = read_metrics("quality")
    assert metrics["base"]["dropped"] == metrics["sources"]["speeches"]["dropped"] == {"held_out": 1}


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("code_ran",)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: Path(path).write_bytes(pickle.dumps(MakesFolder(), 2)), "not a plain tensor"),
        (lambda path: torch.save(MakesFolder(), path), "not a plain tensor"),
        (lambda path: torch.save({"tokens": torch.arange(3)}, path), "not a plain tensor"),
        (lambda path: torch.save(torch.ones(3), path), "holds float32"),
        (lambda path: torch.save(torch.ones(2, 2).int(), path), r"shape \(2, 2\)"),
        (lambda path: torch.save(torch.tensor([1, 50257]), path), "outside the 50257"),
        (lambda path: torch.save(torch.tensor([-1, 5]), path), "outside the 50257"),
    ],
)
def test_an_unusable_base_is_refused_and_no_code_runs(build, save, message):
    save("base.pt")
    with pytest.raises(CorpusmillError, match=f"base.pt.*{message}"):
        build({"quality.base": "base.pt"})
    assert not Path("code_ran").exists()


@pytest.mark.parametrize("shuffle", ["none", "documents"])
@pytest.mark.parametrize("count", [100, 50_000])
def test_a_base_that_its_origins_do_not_describe_is_refused(build, count, shuffle):
    build({"quality.shuffle": shuffle})
    before = Path("data/quality_corpus.pt").read_bytes()
    torch.save(torch.arange(count), "data/communication_corpus.pt")
    with pytest.raises(CorpusmillError, match=f"communication_corpus.parquet .* {count:,} tokens"):
        quality.main()
    assert Path("data/quality_corpus.pt").read_bytes() == before


def test_a_base_that_is_all_held_out_needs_a_source_beside_it(build, stream_of, prose):
    make_snapshot(Path("data/raw/readme"), [prose[0]])
    torch.save(torch.tensor(stream_of([prose[0]])), "base.pt")
    changes = {"held_out": {"readme": 1}, "quality.base": "base.pt", "quality.shuffle": "none"}
    with pytest.raises(CorpusmillError, match=r"scored text leaves nothing of base\.pt"):
        build(changes | {"quality.sources": {"speeches": 0}})
    assert not Path("data/quality_corpus.pt").exists()
    assert build(changes | {"quality.sources": {"speeches": 1}})[1] == stream_of(prose[1:60])
