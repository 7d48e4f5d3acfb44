"""Which documents are set aside to be scored, and that a choice stays put."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from corpusmill.core.arrays import as_text_array
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_snapshot
from corpusmill.matching.sampling import least_tokens
from corpusmill.matching.set_aside import write_held_out, write_set_aside
from corpusmill.project.conflicts import mend_conflicts
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import load_params, parse_params
from tests.helpers import reference_encoder, write_jsonl
from tests.pipeline.everything import run_script

TEXT = {"local": {"text": {"path": "text.jsonl"}}}
GPT2 = "data/pretrained/gpt2"
SETS = {
    "held_out": {"text": 12},
    "windows": {"source": "text", "tokenizer": GPT2, "seq_len": 32},
    "holdout": {"test_rows": 10, "train_rows": 5},
    "shards": {"web": {"source": "text", "tokenizer": GPT2, "validation_tokens": 2000}},
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(texts, name="text"):
    write_jsonl(Path(f"{name}.jsonl"), [each if isinstance(each, dict) else {"text": each} for each in texts])


def choose(sources=TEXT, **sections):
    """Build the upstream sources and both stages, and return the texts of each snapshot that they wrote."""
    Path("params.yaml").write_text(json.dumps({"sources": sources, **sections}))
    for kind, stage in (("local", "ingest"), ("curated", "curate")):
        for name in sources.get(kind, ()):
            run_script(f"python -m stages.{stage} {name}")
    params = load_params()
    names = [f"held_out/{name}" for name in write_held_out(params)]
    folders = {name: Path("data", name) for name in names}
    folders |= {name: Path("data/set_aside", name) for name in write_set_aside(params)}
    return {
        name: [text for piece in open_snapshot(folder).pieces for text in piece.texts().to_pylist()]
        for name, folder in folders.items()
    }


def manifest(name):
    return open_snapshot(Path("data", name)).manifest


def delete_entry(file, name):
    lines = Path(file).read_text().splitlines(keepends=True)
    Path(file).write_text("".join(line for line in lines if f'"{name}"' not in line))


def chat(prompt, answer):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}


def test_held_out_text_is_sampled_from_the_whole_source_whatever_its_order(prose, small_pieces):
    write([*prose[:200], *prose[:50]])
    first = choose(held_out={"text": 20})["held_out/text"]
    places = [prose.index(text) for text in first]
    assert len(set(places)) == 20 and min(places) < 50 and max(places) > 150
    Path("held_out.json").unlink()
    write(prose[199::-1])
    assert choose(held_out={"text": 20})["held_out/text"] == first
    with pytest.raises(CorpusmillError, match=r"held_out\.text is 201, but the source ran out at 200"):
        choose(held_out={"text": 201})


def test_auto_is_capped_by_bytes(prose, capsys):
    write([" ".join(prose[:60]), prose[60]])
    assert choose(held_out={"text": "auto"}) == {"held_out/text": [prose[60]]}
    Path("held_out.json").unlink()
    texts = [*(" ".join(prose[first : first + 20]) for first in range(100, 300, 20)), *prose[:100]]
    write(texts)
    held = choose(held_out={"text": "auto"})["held_out/text"]
    assert len(held) == 5 and len("".join(held)) <= len("".join(texts)) / 20
    Path("held_out.json").unlink()
    write(prose[:1])
    assert choose(held_out={"text": "auto"}) == {}
    advice = capsys.readouterr().err
    assert "set section_chars on the source text to a tenth" in advice and "no row of JSON" in advice


def test_sections_of_one_line_are_told_apart_by_their_text(prose):
    Path("book.txt").write_text(" ".join(prose[:60]))
    sources = {"local": {"text": {"path": "book.txt", "section_chars": 1000}}}
    [held] = choose(sources, held_out={"text": "auto"}).values()
    assert 0 < len("".join(held)) <= Path("book.txt").stat().st_size / 20
    assert manifest("held_out/text")["by_origin"] is False
    assert choose(sources, held_out={"text": "auto"}) == {"held_out/text": held}


def test_documents_of_mostly_boilerplate_are_a_last_resort(prose):
    write([*(f"{prose[0]} Stub {number}." for number in range(60)), *prose[1:11]])
    assert set(choose(held_out={"text": 10})["held_out/text"]) == set(prose[1:11])
    assert len(choose(held_out={"text": 12})["held_out/text"]) == 12
    assert manifest("held_out/text")["role"] == "held_out"


def test_no_set_takes_a_file_that_is_only_a_licence(prose):
    licence = prose[0][:600]
    bare = [licence + "." * number for number in range(20)]
    write([*bare, *(f"{licence} {text}" for text in prose[1:60])])
    chosen = choose(**SETS)
    assert len(chosen) == 3 and not {text for texts in chosen.values() for text in texts} & set(bare)


def test_a_benchmark_is_whole_and_unrecorded_and_no_set_takes_its_text(prose):
    write(prose[:100])
    write(prose[:60], "exam")
    sources = {"local": {**TEXT["local"], "exam": {"path": "exam.jsonl"}}}
    chosen = choose(sources, **SETS | {"held_out": {"text": 12, "exam": None}})
    assert chosen.pop("held_out/exam") == prose[:60] and manifest("held_out/exam")["role"] == "benchmark"
    assert len(chosen) == 3 and {text for texts in chosen.values() for text in texts} <= set(prose[60:100])
    assert "exam" not in Path("held_out.json").read_text()


def test_too_much_held_out_text_is_refused(prose, monkeypatch):
    monkeypatch.setattr("corpusmill.matching.set_aside.MAX_BYTES", 5000)
    write(prose[:9])
    with pytest.raises(CorpusmillError, match=r"held_out\.text takes the held-out text over the limit"):
        choose(held_out={"text": None})


@pytest.mark.parametrize(
    ("sets", "advice"),
    [
        ({"a": {"validation_tokens": 10**9}}, r"shards\.a\.validation_tokens takes .* Lower it"),
        ({"a": {"validation": "dev"}}, r"shards\.a\.validation takes .* Name a smaller source"),
        ({name: {"validation_tokens": 500} for name in "abc"}, r"shards\.[bc]\.validation_tokens takes"),
    ],
)
def test_too_much_validation_text_is_refused_before_any_is_written(prose, monkeypatch, sets, advice):
    monkeypatch.setattr("corpusmill.matching.sampling.MAX_SET_ASIDE_BYTES", 5000)
    write([text[:200] for text in prose[:200]])
    write([text[:200] for text in prose[200:300]], "dev")
    shards = {name: {"source": "text", "tokenizer": GPT2, **each} for name, each in sets.items()}
    with pytest.raises(CorpusmillError, match=advice):
        choose({"local": {**TEXT["local"], "dev": {"path": "dev.jsonl"}}}, shards=shards)
    assert not Path("data/set_aside").exists() and not Path("set_aside.json").exists()


def test_more_files_another_shuffle_and_a_cleaning_step_keep_the_choice(prose, small_pieces):
    texts = [f"{text} Write to writer{number}@example.com." for number, text in enumerate(prose[:300])]
    write(texts[:150])
    first, records = choose(**SETS), [Path(name).read_bytes() for name in ("held_out.json", "set_aside.json")]
    assert first["test/text"] == texts[:11]
    write(texts[::-1])
    shuffled = {"local": {"text": {"path": "text.jsonl", "shuffle": {"seed": 7, "buffer": 100}}}}
    assert choose(shuffled, **SETS) == first
    assert [Path(name).read_bytes() for name in ("held_out.json", "set_aside.json")] == records

    cleaned = shuffled | {"curated": {"clean": {"source": "text", "mask_emails": True}}}
    masked = choose(cleaned, **json.loads(json.dumps(SETS).replace('"text"', '"clean"')))
    for name, before in first.items():
        due = [f"{text.rpartition(' ')[0]} [EMAIL]." for text in before]
        assert masked[name.replace("text", "clean")] == due
    about = manifest("set_aside/test/clean")
    assert (about["role"], about["roots"], about["by_origin"]) == ("test", ["text"], True)


def test_another_path_and_another_source_name_in_one_edit_keep_the_choice(prose):
    def named(name, path):
        sections = json.loads(json.dumps(SETS).replace('"text"', f'"{name}"'))
        chosen = choose({"local": {name: {"path": path}}}, **sections)
        return {folder.partition("/")[0]: texts for folder, texts in chosen.items()}

    write(prose[:150])
    write(prose[150:300], "more")
    first = named("text", "text.jsonl")
    assert named("both", ["more.jsonl", "text.jsonl"]) == first
    # One shared document does not make another dataset the same one.
    write([*prose[150:300], first["test"][0]], "other")
    assert named("other", "other.jsonl")["test"] == prose[150:161]


def test_a_larger_request_adds_to_a_choice_and_a_smaller_takes_its_first_part(prose):
    def asking(factor):
        shards = {"web": SETS["shards"]["web"] | {"validation_tokens": 1000 * factor}}
        more = {"held_out": {"text": 6 * factor}, "holdout": {"test_rows": 5 * factor}, "shards": shards}
        return choose(**SETS | more)

    write(prose[:150])
    first = asking(2)
    write(prose[299::-1])
    smaller, larger = asking(1), asking(4)
    for name, texts in first.items():
        assert len(smaller[name]) < len(texts) < len(larger[name]) == len(set(larger[name]))
        assert smaller[name] == texts[: len(smaller[name])] and larger[name][: len(texts)] == texts
    again = asking(2)
    assert all(again[name] == larger[name][: len(again[name])] for name in first)


def test_what_is_left_of_a_choice_serves_until_it_is_too_little(prose):
    write(prose[:100])
    held = choose(held_out={"text": 10})["held_out/text"]
    write([text for text in prose[:100] if text not in held[:3]])
    assert choose(held_out={"text": 10})["held_out/text"] == held[3:]
    assert manifest("held_out/text")["gone"] == 3
    write(prose[100:200])
    with pytest.raises(CorpusmillError, match=r'10 of the 10 documents.*delete the line "held_out/text"'):
        choose(held_out={"text": 10})
    delete_entry("held_out.json", "held_out/text")
    assert len(choose(held_out={"text": 10})["held_out/text"]) == 10

    write(prose[200:300], "mine")
    anew = choose({"local": {"text": {"path": "mine.jsonl"}}}, held_out={"text": 10})["held_out/text"]
    assert len(anew) == 10 and set(anew) <= set(prose[200:300])


def test_the_test_split_passes_over_short_documents_and_those_that_start_alike(prose):
    alike = [f"{prose[0][:300]} {text}" for text in prose[100:140]]
    write([*(text[:70] for text in prose[200:260]), *alike, *prose[1:40]])
    assert choose(windows=SETS["windows"], holdout=SETS["holdout"]) == {"test/text": [alike[0], *prose[1:11]]}


def test_the_longest_documents_make_the_test_split_where_none_is_sure_to_give_a_row(prose):
    texts = [" ".join(text.split()[: 10 + number % 20]) for number, text in enumerate(prose[:200])]
    write(texts)
    [chosen] = choose(windows=SETS["windows"], holdout=SETS["holdout"]).values()
    assert len(chosen) == 15 and min(len(text.split()) for text in chosen) == 28


def test_tokens_are_counted_from_below_in_every_script(prose, gpt2):
    texts = [
        prose[0],
        Path(__file__).read_text(),
        "今天天气很好我们一起去公园散步吧" * 20,
        "भारत एक विशाल देश है और यहाँ अनेक भाषाएँ बोली जाती हैं। " * 20,
        "วันนี้อากาศดีเราไปเดินเล่นที่สวนกันเถอะ" * 20,
    ]
    least = least_tokens(as_text_array(texts)).tolist()
    assert least[0] == len(prose[0].split()) and least[2:] == [16 * 20 // 3, 12 * 20, 39 * 3 * 20 // 12]
    assert all(count <= len(reference_encoder(gpt2)(text)) for count, text in zip(least, texts, strict=True))


def test_shards_get_enough_for_their_tokens_and_a_mix_gives_its_shares(prose, gpt2):
    write(prose[:300])
    write(prose[300:], "more")
    sources = {
        "local": {**TEXT["local"], "more": {"path": "more.jsonl"}},
        "selected": {"best": {"source": "more", "like": "text", "keep": 0.5}},
        "mixed": {"blend": {"sources": {"text": 3, "best": 1}}},
    }
    shards = {name: {"source": name, "validation_tokens": 20000} for name in ("text", "blend")}
    encode, chosen = reference_encoder(gpt2), choose(sources, shards=shards)
    tokens = {name: sum(len(encode(text)) for text in texts) for name, texts in chosen.items()}
    due = {"shards.text/text": 20000, "shards.blend/text": 15000, "shards.blend/more": 5000 / 0.5 * 1.5}
    assert tokens.keys() == due.keys()
    assert all(due[name] < tokens[name] < 1.5 * due[name] for name in due)
    assert set(chosen["shards.blend/text"]) < set(chosen["shards.text/text"])


def test_chats_are_split_by_prompt_and_sets_share_their_choice():
    chats = [chat(f"What is {number} squared?", answer) for number in range(100) for answer in ("Hm.", "Oh.")]
    write(chats)
    write([chat(f"What is {number} squared?", "Ah.") for number in range(0, 200, 2)], "more")
    sources = {"local": {**TEXT["local"], "more": {"path": "more.jsonl"}}}
    one = {"sources": {"text": 1}, "validation_fraction": 0.1}
    [first] = choose(sources, sft=one).values()
    assert len(first) == 20 and len({text.partition("\n")[0] for text in first}) == 10

    write([*chats, *(chat(f"Is {number} odd?", "No.") for number in range(400))])
    chat_sets = {"small": one | {"validation_fraction": 0.02}, "whole": one | {"split_by": "chat"}}
    chosen = choose(sources, sft=one, chat_sets=chat_sets)
    assert chosen["sft/text"] == first and set(chosen["chat_sets.small/text"]) == set(first)
    assert len(chosen["chat_sets.whole/text"]) == 60
    assert choose(sources, sft=one | {"validation_fraction": 0.05})["sft/text"] == first[:10]

    both = choose(sources, sft=one | {"sources": {"text": 1, "more": 1}})
    prompts = {text.partition("\n")[0] for texts in both.values() for text in texts}
    for name in ("text", "more"):
        texts = open_snapshot(Path("data/raw", name)).pieces[0].texts().to_pylist()
        assert set(both[f"sft/{name}"]) == {text for text in texts if text.partition("\n")[0] in prompts}


def test_all_of_the_users_own_validation_source_and_test_split_is_set_aside(prose, gpt2):
    write(prose[:50])
    write(prose[50:55], "dev")
    encode = reference_encoder(gpt2)
    np.savez("mine.npz", tokens=[[50256, *encode(text)[:31]] for text in prose[:3]])
    chosen = choose(
        {"local": {**TEXT["local"], "dev": {"path": "dev.jsonl"}}},
        shards={"web": {"source": "text", "validation": "dev"}},
        windows=SETS["windows"] | {"tokenizer": str(gpt2)},
        corpus={"test_split": "mine.npz"},
    )
    assert chosen == {"shards.web/dev": prose[50:55]}
    run_script("python -m stages.set_aside")
    rows = open_snapshot(Path("data/set_aside/own_test/rows")).pieces[0].texts().to_pylist()
    assert [encode(row) for row in rows] == [encode(text)[:31] for text in prose[:3]]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ("shards: {s: {source: a, validation: best}}", "comes from a selection or a mix"),
        ("shards: {s: {source: best, validation: a}}", "which the set trains on"),
        ("held_out: {b: null}\nsft: {sources: {a: 1}, validation: b}", "makes a benchmark"),
        (
            "tokenizer: {source: best}\nwindows: {source: a}\ncorpus: {test_split: mine.npz}",
            "Copy the tokenizer that made the file",
        ),
    ],
)
def test_scored_text_that_could_not_be_kept_apart_is_refused(sections, message):
    sources = "{local: {a: {path: a}, b: {path: b}}, selected: {best: {source: a, like: b, keep: 0.5}}}"
    with pytest.raises(CorpusmillError, match=message):
        parse_params(f"sources: {sources}\n{sections}")


def test_the_stanza_watches_what_decides_the_choice_and_needs_no_sync_for_it():
    def stanzas(source="blend", weight=1, fraction=0.1):
        local = {name: {"path": name} for name in ("a", "b", "unused")}
        settings = {
            "sources": {"local": local, "mixed": {"blend": {"sources": {"a": 1, "b": weight}, "seed": 1}}},
            "held_out": {"a": 5},
            "tokenizer": {"source": "blend"},
            "sft": {"sources": {"a": 1}, "block_size": 64, "validation_fraction": fraction},
            "shards": {"s": {"source": source, "format": "megatron", "validation_tokens": 100}},
        }
        return pipeline(parse_params(json.dumps(settings)))["stages"]

    stages = stanzas()
    assert stages["set_aside"]["params"][:-1] == [
        *("sft.validation_fraction", "shards.s.source", "shards.s.validation_tokens"),
        "sources.mixed.blend.sources",
    ]
    assert stages["set_aside"]["deps"][1:] == ["data/raw/a", "data/raw/b", "data/held_out", "set_aside.json"]
    assert "data/set_aside" in stages["mix"]["do"]["deps"]
    assert "data/set_aside" not in stages["tokenizer"]["deps"]
    assert stanzas(source="b", weight=0, fraction=0) == stages


def test_a_conflict_in_the_record_is_mended_unless_the_choices_contradict(prose):
    def entries(**counts):
        Path("held_out.json").unlink(missing_ok=True)
        choose({"local": {name: {"path": "text.jsonl"} for name in counts}}, held_out=counts)
        return "".join(Path("held_out.json").read_text().splitlines(keepends=True)[1:-2])

    def merge(ours, theirs):
        marked = f'{{\n<<<<<<< HEAD\n{ours}=======\n{theirs}>>>>>>> other\n  "format_version": 1\n}}\n'
        Path("held_out.json").write_text(marked)
        return mend_conflicts()

    write(prose[:40])
    ours, theirs, joined = entries(a=3, b=6), entries(a=5, c=2), entries(a=5, b=6, c=2)
    assert merge(ours, theirs) == [Path("held_out.json")] and joined in Path("held_out.json").read_text()
    write(random.Random(0).sample(prose[40:], 40))
    with pytest.raises(CorpusmillError, match="each side chose other documents for held_out/a"):
        merge(ours, entries(a=3))
