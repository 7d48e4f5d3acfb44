"""Ways to damage the small project, each with the check that must notice and words of its complaint."""

import pickle
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from corpusmill.core.origins import read_origins, write_origins
from tests.helpers import make_snapshot
from tests.verify.small import build, change, edit_json, lock_tokenizer

BOS, EOS, IM_START, IM_END = 1, 2, 4, 5
WINDOWS = {"test": "test_tokens", "train": "train_tokens", "corpus": "corpus_300k"}
SPLITS, TRAINING = list(WINDOWS), ["train", "corpus"]
STREAMS = ["communication", "quality"]
SHARDS = ["shards/nanogpt", "shards/llmc", "shards/megatron"]
TOKENS = [*SPLITS, *STREAMS, "sft", *SHARDS]
SNAPSHOTS = ["raw/speeches", "raw/clean"]
METRICS = {
    **{"test": "holdout_test", "train": "holdout_train"},
    **{"raw/speeches": "ingest_speeches", "raw/clean": "curate_clean"},
}
BUNDLE, SFT = Path("data/vocab_bundle"), Path("data/sft/train")

DAMAGE = []


def noticed(artifacts, check, words, cases=DAMAGE):
    def add(damage):
        names = [artifacts] if isinstance(artifacts, str) else artifacts
        cases.extend((name, check, words, damage) for name in names)
        return damage

    return add


def main_file(name):
    files = {
        **{split: f"{stem}.npz" for split, stem in WINDOWS.items()},
        **{stream: f"{stream}_corpus.pt" for stream in STREAMS},
        **{snapshot: f"{snapshot}/part-000000.parquet" for snapshot in SNAPSHOTS},
        **{folder: f"{folder}/tokenizer.json" for folder in ("tokenizer", "pretrained/gpt2")},
        "sft": "sft/train/tokens.npy",
        "vocab_bundle": "vocab_bundle/pair_stats.npz",
        "shards/nanochat": "shards/nanochat/tokens/train.bin",
        "shards/llmc": "shards/llmc/train_000000.bin",
    }
    return Path("data") / files.get(name, f"{name}/train.bin")


def metrics(name):
    return Path(f"metrics/{METRICS.get(name, name.replace('/', '_'))}_info.json")


def load(path):
    if path.suffix == ".bin":
        return np.fromfile(path, "<u2", offset=1024 * ("llmc" in path.parts))
    if path.suffix == ".pt":
        return torch.load(path, weights_only=True).numpy()
    return np.load(path)["tokens"] if path.suffix == ".npz" else np.load(path)


def save(path, array):
    if path.suffix == ".bin":
        path.write_bytes(path.read_bytes()[: 1024 * ("llmc" in path.parts)] + array.tobytes())
    elif path.suffix == ".pt":
        torch.save(torch.from_numpy(array), path)
    elif path.suffix == ".npz":
        np.savez(path, tokens=array)
    else:
        np.save(path, array)


@contextmanager
def edited(path):
    array = load(path)
    yield array
    save(path, array)


@contextmanager
def statistics(kind):
    arrays = dict(np.load(BUNDLE / f"{kind}_stats.npz"))
    yield arrays
    np.savez(BUNDLE / f"{kind}_stats.npz", **arrays)


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@noticed([*TOKENS, *SNAPSHOTS, "tokenizer", "pretrained/gpt2", "vocab_bundle"], "intact", "")
def cut_off(name):
    content = main_file(name).read_bytes()
    main_file(name).write_bytes(content[: len(content) // 2 | 1])


@noticed([*SPLITS, *STREAMS, "vocab_bundle"], "intact", "")
@noticed(SNAPSHOTS, "intact", "sha256")
def flipped_bit(name):
    flip_byte(main_file(name), main_file(name).stat().st_size // 2)


@noticed(["sft", "vocab_bundle", *SHARDS, *SNAPSHOTS], "intact", "")
def missing_file(name):
    main_file(name).unlink()


@noticed([*SPLITS, *STREAMS, "sft"], "shape", "int64")
def wide_dtype(name):
    save(main_file(name), load(main_file(name)).astype(np.int64))


@noticed(SPLITS, "shape", "rows is")
def row_lost(name):
    save(main_file(name), load(main_file(name))[:-1])


@noticed(SPLITS, "shape", "seq_len is 48")
def short_rows(name):
    save(main_file(name), load(main_file(name))[:, :-1])


@noticed(SHARDS, "shape", "train_000099.bin")
def stray_shard(name):
    shutil.copy(main_file(name), main_file(name).with_name("train_000099.bin"))


@noticed(TOKENS, "tokenizer", "names the tokenizer")
@noticed("tokenizer", "hash", "dvc.lock")
def other_tokenizer(name):
    lock_tokenizer()
    edit_json(main_file("tokenizer"), lambda definition: definition["model"]["merges"].pop())


@noticed("pretrained/gpt2", "hash", "tokenizer_sha256")
def other_published_tokenizer(name):
    """Its metrics are as an earlier release wrote them, with the hash."""
    edit_json(main_file(name), lambda definition: definition["model"]["merges"].pop())


@noticed(TOKENS, "ids", "the id 700")
def id_past_the_vocabulary(name):
    with edited(main_file(name)) as ids:
        ids.flat[-7] = 700


@noticed([*SPLITS, *STREAMS], "ids", "negative")
def negative_id(name):
    with edited(main_file(name)) as ids:
        ids.flat[7] = -1


@noticed(SPLITS, "bos", "row 7")
def no_bos(name):
    with edited(main_file(name)) as rows:
        rows[7, 0] = 300


@noticed(SPLITS, "bos", "row 7")
def second_bos(name):
    with edited(main_file(name)) as rows:
        rows[7, 1] = BOS


@noticed(SPLITS, "duplicates", "row 8")
def repeated_row(name):
    with edited(main_file(name)) as rows:
        rows[8] = rows[2]


@noticed(TRAINING, "test_overlap", "row 8")
def row_of_the_test_split(name):
    with edited(main_file(name)) as rows:
        rows[8] = load(main_file("test"))[3]


@noticed(TRAINING, "test_ngrams", "row 8")
def test_row_behind_a_byline(name):
    with edited(main_file(name)) as rows:
        rows[8, 6:] = load(main_file("test"))[3, 1:-5]


@noticed("corpus", "holds_train", "row 8")
def train_row_changed(name):
    with edited(main_file(name)) as rows:
        rows[8, 20] += 1


@noticed(TOKENS, "origins", "other lengths")
def origin_lost(name):
    path = Path("data/origins", name if name in SHARDS else main_file(name).stem).with_suffix(".parquet")
    path = SFT / "origins.parquet" if name == "sft" else path
    origins, about = read_origins(path)
    write_origins(path, origins.slice(1), **about)


def _falsify(name, key, words):
    def false_metric(name):
        def add_one(counts):
            *parents, last = key.split(".")
            for parent in parents:
                counts = counts[parent]
            counts[last] += 1

        edit_json(metrics(name), add_one)

    false_metric.__name__ = f"false_{key}"
    noticed(name, "counts", words)(false_metric)


_falsify(["test", "train", *SNAPSHOTS, *SHARDS], "kept", "kept is")
_falsify(["test", "train", *SNAPSHOTS, *SHARDS], "read", "read, but")
_falsify("corpus", "dropped_near_test", "documents_pulled")
_falsify("corpus", "overlap_with_old_train", "overlap_with_old_train")
_falsify(STREAMS, "tokens", "tokens is")
_falsify("communication", "sources.chats.kept", "add up")
_falsify("sft", "train.target_tokens", "target_tokens")
_falsify("sft", "sources.chats.read", "read, but")
_falsify("vocab_bundle", "valid_pairs", "valid_pairs")


@noticed("corpus", "counts", "overlap_with_test is 0")
def leak_that_the_metrics_deny(name):
    with edited(main_file(name)) as rows:
        rows[-1] = load(main_file("test"))[3]


@noticed([*STREAMS, *SHARDS], "delimiters", "2")
def outer_delimiter_lost(name):
    with edited(main_file(name)) as ids:
        ids[0 if name == "shards/llmc" else -1] = 300


@noticed([*STREAMS, *SHARDS], "text", "shuffled")
def shuffled_tokens(name):
    for path in main_file(name).parent.glob("*.bin") if name in SHARDS else [main_file(name)]:
        with edited(path) as ids:
            np.random.default_rng(0).shuffle(ids)


@noticed(SPLITS, "text", "row 0")
def shuffled_rows(name):
    rows = np.resize(load(main_file(name)), (60, 48))  # the test split's ten are too few to tell
    rows[:, 1:] = np.random.default_rng(0).permuted(rows[:, 1:], axis=1)
    save(main_file(name), rows)


@noticed(["corpus", *STREAMS, "shards/nanogpt"], "text", "another tokenizer's")
def ids_off_by_one(name):
    with edited(main_file(name)) as ids:
        ids[(ids > 20) & (ids < 699)] += 1


@noticed(STREAMS, "text", "shuffled")
def shuffled_end(name):
    with edited(main_file(name)) as ids:
        np.random.default_rng(0).shuffle(ids[-9000:-1])


@noticed("communication", "duplicates", "1 × 3")
def chat_a_third_time(name):
    ids = load(main_file(name))
    save(main_file(name), np.append(ids, ids[: np.argmax(ids == EOS) + 1]))


@noticed("communication", "duplicates", "not repeated as")
def speech_twice_as_the_chats_are(name):
    ids = load(main_file(name))
    save(main_file(name), np.append(ids, ids[np.flatnonzero(ids == EOS)[-2] + 1 :]))


@noticed(SHARDS, "validation", "1 training documents")
def validation_document_in_train(name):
    held_out = load(main_file(name).with_name(main_file(name).name.replace("train", "val")))
    length = np.flatnonzero(held_out[1:] == EOS)[0] + 2
    with edited(main_file(name)) as ids:
        ids[:length] = held_out[:length]


@noticed("shards/nanogpt", "layout", "meta.pkl")
def false_meta(name):
    Path("data/shards/nanogpt/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 699}))


@noticed("shards/llmc", "layout", "header")
def false_header(name):
    flip_byte(main_file(name), 8)


def _flip_in_index(words, position):
    def false_index(name):
        path = Path("data/shards/megatron/train.idx")
        flip_byte(path, position(int(np.fromfile(path, "<u8", 1, offset=18)[0])))

    noticed("shards/megatron", "layout", words)(false_index)


_flip_in_index("header", lambda documents: 17)
_flip_in_index("lengths", lambda documents: 34 + 4)
_flip_in_index("offsets", lambda documents: 34 + 4 * documents + 8)
_flip_in_index("document index", lambda documents: -8)


def an_answer():
    """Where a whole answer of several tokens starts and stops."""
    ids, mask = load(SFT / "tokens.npy"), load(SFT / "mask.npy").astype(int)
    runs = np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2)
    return next((start, stop) for start, stop in runs if stop - start > 5 and ids[stop - 1] == IM_END)


def _change_mask(title, check, words, where, value):
    def damage(name):
        start, stop = an_answer()
        with edited(SFT / "mask.npy") as mask:
            mask[where(start, stop)] = value

    damage.__name__ = title
    noticed("sft", check, words)(damage)


_change_mask("mask_of_two", "masks", "0 and 1", lambda start, stop: start, 2)
_change_mask("first_token_a_target", "masks", "first token", lambda start, stop: 0, 1)
_change_mask("end_marker_no_target", "masks", "stop before", lambda start, stop: stop - 1, 0)
_change_mask("hole_in_an_answer", "masks", "stop before", lambda start, stop: start + 2, 0)
_change_mask("target_after_the_end", "masks", "stop before", lambda start, stop: stop, 1)
_change_mask("header_a_target", "answers", "don't start", lambda start, stop: slice(start - 2, start), 1)
_change_mask("line_break_a_target", "answers", "don't start", lambda start, stop: start - 1, 1)
_change_mask("answer_starts_late", "answers", "don't start", lambda start, stop: slice(start, start + 2), 0)


@noticed("sft", "masks", "ends no answer")
def everything_a_target(name):
    with edited(SFT / "mask.npy") as mask:
        mask[:] = 1
        mask[load(SFT / "offsets.npy")[:-1]] = 0


@noticed("sft", "answers", "don't start")
def question_a_target(name):
    ids = load(SFT / "tokens.npy")
    end = np.flatnonzero(ids[: an_answer()[0]] == IM_END)[-1]
    with edited(SFT / "mask.npy") as mask:
        mask[np.flatnonzero(ids[:end] == IM_START)[-1] + 1 : end + 1] = 1


@noticed("sft", "targets", "Example 3 of train")
def example_without_targets(name):
    with edited(SFT / "mask.npy") as mask:
        mask[slice(*load(SFT / "offsets.npy")[3:5])] = 0


@noticed("sft", "shape", "longer than the block")
def example_past_the_block(name):
    with edited(SFT / "offsets.npy") as offsets:
        offsets[1:-1] = offsets[-1] - np.arange(len(offsets) - 2, 0, -1)  # the first takes nearly all


@noticed("sft", "packing", "each example once")
def example_packed_twice(name):
    with edited(SFT / "packed_examples.npy") as examples:
        examples[0] = examples[1]


@noticed("sft", "packing", "over 161 tokens")
def overfull_rows(name):
    with edited(SFT / "packed_examples.npy") as examples:
        examples[:] = np.argsort(np.diff(load(SFT / "offsets.npy")))


@noticed("sft", "validation", "1 training examples")
def validation_example_in_train(name):
    held_out = SFT.with_name("validation")
    example = load(held_out / "tokens.npy")[: load(held_out / "offsets.npy")[1]]
    with edited(SFT / "tokens.npy") as ids, edited(SFT / "offsets.npy") as offsets:
        ids[: len(example)] = example
        offsets[1:9] = len(example) + np.arange(8)


@noticed("sft", "counts", "By its weight")
def other_weight(name):
    change(Path(), {"sft.sources.chats": 2.0})


def _change_setting(name, check, key, value):
    def damage(name):
        change(Path(), {key: value})

    damage.__name__ = f"other_{key}"
    noticed(name, check, f"{key} is")(damage)


_change_setting("communication", "counts", "communication.sources", {"chats": 2, "speeches": 1, "notes": 1})
_change_setting("quality", "counts", "quality.sources", {"notes": 1})
_change_setting("shards/nanogpt", "shape", "shards.nanogpt.source", "clean")


@noticed("vocab_bundle", "shape", "pair_count is int64")
def wide_counts(name):
    with statistics("pair") as arrays:
        arrays["pair_count"] = arrays["pair_count"].astype(np.int64)


@noticed("vocab_bundle", "vocabulary", "vocab.json")
def swapped_ids(name):
    edit_json(BUNDLE / "vocab.json", lambda vocab: vocab["token_to_id"].update({"0": 7, "1": 6}))


@noticed("vocab_bundle", "vocabulary", "tokenizer.json")
def other_merges(name):
    edit_json(BUNDLE / "tokenizer.json", lambda definition: definition["model"]["merges"].reverse())


def _nudge(kind, key):
    def damage(name):
        with statistics(kind) as arrays:
            array = arrays[key]
            array.flat[array.argmax()] *= np.array(0.9999).astype(array.dtype)

    damage.__name__ = f"false_{key}"
    noticed("vocab_bundle", f"{kind}_priors", "prob" if "count" in key else key)(damage)


for _key in ("count", "prob", "surprisal", "importance_prior"):
    _nudge("token", _key)
    _nudge("pair", f"pair_{_key}")
_nudge("pair", "pair_valid_mask")


@noticed("vocab_bundle", "counts", "letter pieces")
def pair_of_digits(name):
    with statistics("pair") as arrays:
        arrays["pair_count"][6, 7] = 1


@noticed("tokenizer", "vocabulary", "special tokens")
def marker_not_special(name):
    edit_json(main_file(name), lambda definition: definition["added_tokens"][4].update(special=False))


@noticed("tokenizer", "vocabulary", "tokenizer_config.json")
def configuration_lost(name):
    main_file(name).with_name("tokenizer_config.json").unlink()


@noticed("tokenizer", "round_trip", "changes")
def lower_casing(name):
    edit_json(main_file(name), lambda definition: definition.update(normalizer={"type": "Lowercase"}))


@noticed("raw/clean", "duplicates", "1 documents")
def copy_left_in(name):
    texts = pq.read_table(main_file(name))["text"].to_pylist()
    make_snapshot(main_file(name).parent, [*texts, texts[5]])


@noticed("raw/clean", "lengths", "5 to")
def short_document_left_in(name):
    make_snapshot(main_file(name).parent, ["short", "long enough " * 20])


@noticed(
    "raw/clean", "references", "1 documents share 13 words in a row with notes. The first is document 2."
)
def reference_left_in(name):
    words = [word for word in Path("notes/odd.md").read_text("utf-8").split()[30:] if word.isalpha()]
    Path("notes/odd.md").write_text(" ".join(words))
    build("ingest notes")
    texts = [" ".join(words[:12]), " ".join(words[12:20]), f"Q: {', '.join(words[5:18]).upper()}?"]
    make_snapshot(main_file(name).parent, texts)
