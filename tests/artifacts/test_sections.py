import json
from collections import defaultdict
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from corpusmill.artifacts.open import open_artifact
from corpusmill.core.origins import read_origins
from stages import ingest, set_aside, shards
from tests.helpers import write_jsonl

END = 50256
FOLDER = Path("data/shards/pretrain")


def build(texts, validation, **settings):
    write_jsonl(Path("text.jsonl"), [{"text": text} for text in texts])
    write_jsonl(Path("mine.jsonl"), [{"text": validation}])
    usual = {"source": "text", "tokenizer": "data/pretrained/gpt2", "validation": "mine"}
    sources = {name: {"path": f"{name}.jsonl"} for name in ("text", "mine")}
    params = {"sources": {"local": sources}, "shards": {"pretrain": usual | settings}}
    Path("params.yaml").write_text(json.dumps(params))
    for name in sources:
        ingest.main(name)
    set_aside.main()
    shards.main("pretrain")
    return json.loads((FOLDER / "shards.json").read_text())


@pytest.mark.parametrize(
    ("settings", "most"), [({"format": "nanochat"}, 1024), ({"format": "llmc", "prefix": "fineweb"}, 896)]
)
def test_long_documents_are_cut_for_a_trainer_that_would_crop_them(workspace, prose, gpt2, settings, most):
    book, dense = "\n\n".join(prose[10:70]), "plain words " * 2000 + "🙂" * 1500
    manifest = build([prose[1], book, dense, prose[2]], " ".join(prose[100:130]), **settings)
    rows = [ids for batch in open_artifact(FOLDER).splits["train"].batches(END) for ids in batch.to_lists()]
    assert most / 2 < max(map(len, rows)) <= most
    origins = read_origins(Path("data/origins/shards/pretrain.parquet"))[0].to_pylist()[-len(rows) :]
    assert [origin["tokens"] for origin in origins] == list(map(len, rows))
    by_line, decode = defaultdict(list), Tokenizer.from_file(str(gpt2 / "tokenizer.json")).decode
    for origin, ids in zip(origins, rows, strict=True):
        by_line[origin["line"]].append(decode(ids))
    assert ("".join(by_line[2]), "".join(by_line[3])) == (book, dense)
    assert sum(text.rstrip().endswith(".") for text in by_line[2]) > 0.8 * len(by_line[2])
    assert manifest["splits"]["val"]["documents"] == 1
    assert manifest["noted"]["extra_sections"] == len(rows) - len(by_line)


def test_a_section_that_is_scored_text_is_dropped(workspace, prose):
    exam = " ".join(prose[100:130])
    book = "\n\n".join([*prose[:20], *prose[100:106], *prose[20:40]])
    manifest = build([book], exam, format="megatron", document_tokens=200)
    assert manifest["dropped"]["near_held_out"] >= 6


def test_nothing_is_cut_for_a_trainer_that_reads_across_documents(workspace, prose):
    assert build([" ".join(prose[:30])], prose[99], format="llmc")["splits"]["train"]["documents"] == 1
