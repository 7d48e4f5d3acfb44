import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from corpusmill.core.errors import CorpusmillError
from corpusmill.stage import write_metrics
from tests.helpers import folder_bytes, run, run_module, stored_texts, write_jsonl
from tests.inspect.report import tiny
from tests.projects import commit


def change(folder, settings, *stages):
    tiny.change_params(folder, settings)
    tiny.run_stages(folder, *stages)


def set_aside(source):
    """The texts of a source that some set is scored on."""
    return {text for folder in Path("data/set_aside").glob(f"*/{source}") for text in stored_texts(folder)}


def scored():
    return len(set_aside("speeches") | set_aside("chats"))


def vocabulary(path):
    return set(Tokenizer.from_file(str(path)).get_vocab())


def test_nothing_differs_after_a_build(diff):
    assert diff("HEAD") == diff("main", "HEAD") == diff("workspace") == {}
    assert {"settings", "raw/clean", "tokenizer", "corpus", "sft", "shards/pretrain"} <= set(diff.unchanged)


def test_more_rows_are_added_rows_and_nothing_on_disk_changes(folder, diff, prose):
    change(folder, {"corpus.rows": 43}, "corpus")
    before = folder_bytes(folder)
    found = diff("HEAD", "--examples", "1")
    assert folder_bytes(folder) == before
    assert list(found) == ["settings", "corpus"] and "corpus" not in diff.unchanged
    assert found["settings"][0] == "corpus.rows: 40 -> 43"
    assert found["corpus"][0] == "rows: 3 added, 0 removed, 40 in both"
    line = [line for line, text in enumerate(prose[:80], 1) if text not in set_aside("speeches")][40]
    assert found["corpus"][1].startswith(f"+ input/speeches.jsonl:{line}  <|bos|>{prose[line - 1][:40]}")
    rows = np.load("data/corpus_300k.npz")["tokens"]
    gained = len(np.setdiff1d(rows[40:], rows[:40]))
    assert any(line.startswith(f"vocabulary in use: {gained} gained, 0 lost") for line in found["corpus"])
    assert diff("workspace", "HEAD")["corpus"][0] == "rows: 0 added, 3 removed, 40 in both"


def test_rows_of_different_tokenizers_are_matched_by_their_documents(folder, diff, prose):
    """The source gains a first line too, so every document is at another place."""
    old = vocabulary(folder / "data/tokenizer/tokenizer.json")
    tiny.write_texts(folder / "input/speeches.jsonl", [prose[99], *prose[:80]])
    change(folder, {"tokenizer.vocab_size": 500}, "ingest speeches", "tokenizer", *tiny.TOKEN_STAGES)
    new, found = vocabulary(folder / "data/tokenizer/tokenizer.json"), diff("HEAD")
    counts = f"{len(new - old)} gained, {len(old - new)} lost, {len(old & new)} in both"
    assert found["tokenizer"][0] == f"vocabulary: {counts}"
    assert found["raw/speeches"][0] == "documents: 1 added, 0 removed, 80 in both"
    assert found["corpus"][0] == "rows, by source document: 1 added, 1 removed, 39 in both"
    assert (
        found["communication"][0]
        == f"documents, by source document: 1 added, 0 removed, {110 - scored()} in both"
    )
    assert found["sft"][0].startswith("train examples, by source document: ")
    [rates] = [line.split()[3::2] for line in found["shards/pretrain"] if line.startswith("bytes per token")]
    assert float(rates[0]) > float(rates[1]) > 1


def test_the_bundle_compares_with_a_bpe_although_it_folds_the_text(folder, diff):
    settings = {"windows.tokenizer": "data/vocab_bundle", "vocab_bundle.vocab_size": 170}
    change(folder, settings, "vocab_bundle", *tiny.TOKEN_STAGES[:3])
    found = diff("HEAD")
    assert found["vocab_bundle"][0] == "vocabulary: 20 gained, 0 lost, 150 in both"
    assert found["corpus"][0] == "rows, by source document: the same 40"


@pytest.mark.parametrize("trainer", ["llmc", "megatron"])
def test_shards_in_another_format_hold_the_same_documents(folder, diff, trainer):
    held_out = json.loads((folder / "data/shards/pretrain/shards.json").read_text())["splits"]["val"][
        "documents"
    ]
    aside, test = (stored_texts(f"data/set_aside/{name}/speeches") for name in ("shards.pretrain", "test"))
    trained = 80 - len({*aside, *test})
    change(
        folder, {"shards.pretrain.format": trainer, "shards.pretrain.shard_tokens": 5000}, "shards pretrain"
    )
    assert diff("HEAD")["shards/pretrain"][:2] == [
        f"train documents: the same {trained}",
        f"val documents: the same {held_out}",
    ]
    change(folder, {"shards.pretrain.validation_tokens": 0}, "shards pretrain")
    assert diff("HEAD", "--examples", "0")["shards/pretrain"][:2] == [
        f"train documents: {len({*aside} - {*test})} added, 0 removed, {trained} in both",
        f"val documents: 0 added, {held_out} removed, 0 in both",
    ]


def test_order_repeats_shares_and_drop_reasons(folder, diff):
    change(folder, {"quality.seed": 1}, "quality")
    assert diff("HEAD")["quality"] == [f"documents: the same {116 - scored()}, in another order"]
    change(folder, {"quality.shuffle": "tokens"}, "quality")
    assert (
        f"documents, by source document: the same {116 - scored()}, in another order"
        in diff("HEAD")["quality"]
    )
    chats = stored_texts("data/raw/chats")
    short = len({*chats[:10]} - set_aside("chats"))  # Their numbers have one digit.
    settings = {
        "quality.shuffle": "none",
        "quality.sources.notes": 50,
        "communication.min_chars": len(chats[10]),
    }
    change(folder, settings, "communication", "quality")
    found = diff("HEAD")
    assert found["quality"][0] == f"documents: 144 added, {short} removed, {116 - scored() - short} in both"
    assert f"sources.chats.dropped.too_short: 0 -> {short}" in found["communication"]
    before, after = found["communication"][-1].removeprefix("share of tokens from speeches: ").split(" -> ")
    assert float(before[:-1]) < float(after[:-1]) < 100


def test_a_changed_mask_alone_is_a_changed_example(folder, diff):
    mask = np.load("data/sft/train/mask.npy")
    mask[1] = 1
    np.save("data/sft/train/mask.npy", mask)
    assert diff("HEAD")["sft"][0] == "train examples: 1 added, 1 removed, 26 in both"


def test_examples_show_the_edit_and_why_a_document_was_dropped(folder, diff, prose):
    tiny.write_texts(folder / "input/speeches.jsonl", [prose[0] + "\x1b[2J\n\u2028set\u202e", *prose[1:80]])
    tiny.write_texts(folder / "input/notes.jsonl", [tiny.NOTES[1], *tiny.NOTES[1:]])
    tiny.run_stages(folder, "ingest speeches", "ingest notes", "curate clean")
    found = diff("HEAD")
    assert (
        found["raw/speeches"][2] == rf"+ input/speeches.jsonl:1  ...{prose[0][-20:]}\x1b[2J\n\u2028set\u202e"
    )
    assert found["raw/clean"] == ["documents: the same 2, in another order"]
    tiny.write_texts(folder / "input/notes.jsonl", [tiny.NOTES[0]] * 3)
    tiny.run_stages(folder, "ingest notes", "curate clean")
    found = diff("HEAD")["raw/clean"]
    assert found[1] == "- input/notes.jsonl:2  A second note."  # edited away: another text was dropped there
    assert "dropped.exact_duplicate: 1 -> 2" in found
    tiny.write_texts(folder / "input/notes.jsonl", tiny.NOTES[:2])
    change(folder, {"sources.curated.clean.min_chars": 20}, "ingest notes", "curate clean")
    assert diff("HEAD")["raw/clean"][1] == "- input/notes.jsonl:2 (dropped: too_short)  A second note."
    tiny.write_texts(folder / "input/notes.jsonl", tiny.NOTES)
    tiny.run_stages(folder, "ingest notes", "curate clean")
    assert "(was dropped: too_short)" in diff("workspace", "HEAD")["raw/clean"][1]


def test_without_the_cache_it_says_so_and_uses_the_metrics(folder, diff):
    change(folder, {"corpus.rows": 43}, "corpus")
    run(folder, "dvc", "commit", "--force", "corpus")
    commit(folder)
    shutil.rmtree("data")
    assert diff("HEAD~")["corpus"][0] == "rows: 3 added, 0 removed, 40 in both"
    shutil.move(".dvc/cache", folder / "shared cache")
    found = diff("HEAD~", "HEAD")
    assert list(found) == ["settings", "corpus"]
    assert found["corpus"][0].startswith("not in the cache for HEAD~ and HEAD, so only the metrics")
    assert "sequences: 40 -> 43" in found["corpus"]
    (folder / ".dvc/config.local").write_text("[cache]\ndir = ../shared cache\n")
    assert diff("HEAD~", "HEAD")["corpus"][0] == "rows: 3 added, 0 removed, 40 in both"


def test_a_users_own_tokenizer_is_read_from_git(folder, diff):
    shutil.copytree("data/tokenizer", "mine")
    change(folder, {"shards.pretrain.tokenizer": "mine"}, "shards pretrain")
    run(folder, "dvc", "commit", "--force", "shards")
    commit(folder)
    shutil.rmtree("mine")
    settings = {"tokenizer.vocab_size": 500, "shards.pretrain.tokenizer": "data/tokenizer"}
    change(folder, settings, "tokenizer", "shards pretrain")
    assert any(
        line.startswith("vocabulary in use: ") and "lost" in line for line in diff("HEAD")["shards/pretrain"]
    )


def test_settings_that_were_never_built_are_pointed_out(folder, diff):
    tiny.change_params(folder, {"corpus.rows": 43, "shards": {}})
    found = diff("HEAD")
    assert found["settings"][-1] == "the data of workspace was built before a change to corpus.rows"
    assert found["shards/pretrain"][0] == "only in HEAD" and "corpus" not in found
    assert "HEAD~ has no dvc.lock, so none of its data was built" in diff("HEAD~")["settings"]


def test_fresh_shards_are_not_called_stale_because_the_report_is(folder, diff):
    change(folder, {"shards.pretrain.validation_tokens": 3000}, "shards pretrain")
    run(folder, "dvc", "commit", "--force", "shards")
    assert diff("HEAD")["settings"] == ["shards.pretrain.validation_tokens: 2000 -> 3000"]


def test_keys_added_removed_or_reordered_are_changed_settings(folder, diff):
    settings = {
        "sources.local.spare": {"path": "input/notes.jsonl"},
        "communication.sources": {"speeches": 1, "chats": 1},
        "quality.sources": {"spare": 1},
        "shards.pretrain.train_tokens": 500,
    }
    tiny.change_params(folder, settings)
    assert diff("HEAD") == {
        "settings": [
            'sources.local.spare: (none) -> {"path": "input/notes.jsonl"}',
            "order of communication.sources: chats, speeches -> speeches, chats",
            "quality.sources.notes: 2 -> (none)",
            "quality.sources.spare: (none) -> 1",
            "shards.pretrain.train_tokens: null -> 500",
            "the data of workspace was built before a change to communication.sources, "
            "quality.sources.notes, quality.sources.spare, shards.pretrain.train_tokens",
        ],
        "raw/spare": ["only in the settings of workspace, and not built"],
    }
    assert diff("HEAD~", "HEAD~") == {"settings": ["HEAD~ has no dvc.lock, so none of its data was built"]}


def test_probes_are_compared_by_their_scores(folder, diff):
    def score(bits):
        scores = {"bits_per_byte": bits, "by_seed": [bits, bits], "scored": {"bytes": 2000}}
        write_metrics(scores, "probe", "mix")

    probe = {"artifact": "data/quality_corpus.pt", "tokenizer": "data/tokenizer", "source": "speeches"}
    tiny.change_params(folder, {"probe": {"mix": probe}})
    assert diff("HEAD")["probe/mix"] == ["only in the settings of workspace, and not built"]
    score(1.5)
    assert diff("HEAD")["probe/mix"][:2] == ["only in workspace", "bits_per_byte: (none) -> 1.5"]
    commit(folder)
    assert diff("HEAD") == {}
    score(2.25)
    assert diff("HEAD") == {
        "probe/mix": ["bits_per_byte: 1.5 -> 2.25", "by_seed: [1.5, 1.5] -> [2.25, 2.25]"]
    }
    tiny.change_params(folder, {"probe": {}})  # which leaves its metrics on disk
    assert diff("HEAD")["probe/mix"][:2] == ["only in HEAD", "bits_per_byte: 1.5 -> (none)"]


def test_sources_whose_files_have_one_name_are_told_apart(folder, diff):
    write_jsonl(folder / "input/pairs.jsonl", [{"left": "A text on the left.", "right": "And on the right."}])
    sides = {
        f"sources.local.{side}": {"path": "input/pairs.jsonl", "text_field": side}
        for side in ("left", "right")
    }
    change(
        folder, sides | {"quality.sources": {"left": 2, "right": 1}}, "ingest left", "ingest right", "quality"
    )
    run(folder, "python", "-m", "corpusmill", "sync")
    run(folder, "dvc", "commit", "--force", "quality")
    commit(folder)
    change(folder, {"quality.sources": {"left": 1, "right": 2}}, "quality")
    counts = [line for line in diff("HEAD")["quality"] if line.startswith("documents")]
    assert counts == [f"documents: 1 added, 1 removed, {112 - scored()} in both"]


def test_a_damaged_artifact_is_named_and_the_rest_goes_on(folder, diff):
    (folder / "data/corpus_300k.npz").write_bytes(b"cut off")
    change(folder, {"quality.seed": 1}, "quality")
    found = diff("HEAD")
    assert "data/corpus_300k.npz can't be read" in found["corpus"][0] and "quality" in found


def test_an_experiment_name_prefers_the_one_made_from_head(folder, diff):
    def experiment(rows):
        baseline = run(folder, "git", "rev-parse", "HEAD").stdout.strip()
        tiny.change_params(folder, {"corpus.rows": rows})
        commit(folder)
        run(folder, "git", "update-ref", f"refs/exps/{baseline[:2]}/{baseline[2:]}/wide", "HEAD")

    experiment(41)
    assert diff("main~", "wide")["settings"][0] == "corpus.rows: 40 -> 41"
    experiment(42)
    with pytest.raises(CorpusmillError, match="Several experiments are named wide"):
        diff("wide")
    run(folder, "git", "checkout", "--quiet", "main~")
    assert diff("HEAD", "wide")["settings"][0] == "corpus.rows: 41 -> 42"


def test_mistakes_get_a_message(folder, diff):
    result = run_module(folder, "corpusmill", "diff", "no-such-name", check=False)
    assert result.returncode == 1 and result.stderr.startswith("error: no-such-name is not a commit")
    with pytest.raises(CorpusmillError, match="--examples is -1"):
        diff("HEAD", "--examples=-1")
    (folder / "dvc.lock").write_text("<<<<<<< HEAD\nstages: {}\n=======\n")
    with pytest.raises(CorpusmillError, match=r"dvc\.lock can't be read in workspace"):
        diff("HEAD")


def test_a_users_own_files_and_unused_sources_suit_the_diff_and_the_report(folder, diff):
    shutil.copy("data/communication_corpus.pt", "base.pt")
    np.savez_compressed("test.npz", tokens=np.load("data/corpus_300k.npz")["tokens"][:5].astype(np.uint16))
    settings = {
        "quality.base": "base.pt",
        "quality.seed": 1,
        "corpus.test_split": "test.npz",
        "communication.sources.chats": 0,
        "sources.local.spare": {"path": tiny.CHATS_FILE},
        "sft.sources.spare": 0.0,
    }
    left = 116 - scored() - 5  # Nothing trains on the user's five test rows any more.
    change(folder, settings, "ingest spare", *tiny.TOKEN_STAGES[1:-1], "report")
    found = diff("HEAD")
    assert found["quality"][0] == f"documents: 0 added, 5 removed, {left} in both"
    assert found["corpus"][0] == "rows: 5 added, 5 removed, 35 in both"
    assert "equal a row of test.npz" in (folder / "data/report.html").read_text("utf-8")
