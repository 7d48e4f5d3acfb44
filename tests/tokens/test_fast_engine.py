"""Small tokenizers of the published shapes get the ids of `tokenizers`, however their texts are cut."""

import json
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from corpusmill.bpe import gigatoken
from corpusmill.bpe.tokenizer_json import byte_characters
from corpusmill.core.arrays import as_text_array
from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.tokens.train import PATTERNS, pre_tokenizer
from tests.helpers import reference_encoder

BITS = [
    *"aabAB1290 \n\t'.,\"-/\r\x04\x1d²½٣é\u0301\u00a0\u2003\u088f\u20c1字国，。😀\U00040000\U0001d7d8",
    *("'s", "  ", " a", "ab", "<|end|>", "<a 1>", "<b>"),
]
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


def split_by(*patterns):
    steps = [Split(Regex(pattern), "isolated") for pattern in patterns]
    return Sequence([*steps, ByteLevel(add_prefix_space=False, use_regex=False)])


SHAPES = {
    "gpt2": {"splitter": pre_tokenizer("gpt2")},
    "roberta": {"splitter": ByteLevel(add_prefix_space=True), "strips": True},
    "smollm2": {
        "splitter": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
        "missing": b"\x04\x1d\xf1\xc0",
    },
    "smollm3": {"splitter": pre_tokenizer("gpt4"), "ignore_merges": True, "strips": True},
    "qwen": {"splitter": split_by(PATTERNS["gpt4"].replace("{1,3}", "")), "normalizer": normalizers.NFC()},
    "o200k": {"splitter": pre_tokenizer("o200k"), "missing": b"\x04"},
    "deepseek": {"splitter": split_by(*DEEPSEEK)},
}


def write_shape(folder, splitter, missing=b"", normalizer=None, ignore_merges=False, strips=False):
    """Its merges are learned across the ends of words, so that a wrong end shows in the ids."""
    lacking = {byte_characters()[byte] for byte in missing}
    draw, bits = random.Random(0), [bit for bit in BITS if not set(bit.encode()) & set(missing)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = sorted(set(byte_characters()) - lacking)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(("".join(draw.choices(bits, k=3)) for _ in range(8000)), trainer)
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    tokenizer.add_special_tokens(["<|start|>"])
    tokenizer.add_tokens(
        [
            AddedToken("<a 1>", normalized=False),
            AddedToken("<b>", lstrip=strips, rstrip=strips, normalized=False),
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=SHAPES)
def pair(request, tmp_path_factory):
    folder = write_shape(tmp_path_factory.mktemp(request.param), **SHAPES[request.param])
    tokenizer = load_tokenizer(folder)
    assert tokenizer.fast
    return tokenizer, reference_encoder(folder)


@pytest.fixture(scope="module")
def qwen_json(tmp_path_factory):
    return (write_shape(tmp_path_factory.mktemp("nfc"), **SHAPES["qwen"]) / "tokenizer.json").read_text()


@settings(max_examples=12)
@given(st.randoms(use_true_random=True), st.integers(1, 9))
def test_any_cuts_keep_the_reference_ids(pair, draw, size):
    tokenizer, reference = pair
    texts = ["".join(draw.choices(BITS, k=draw.choice([0, 1, 5, 60]))) for _ in range(20)]
    with patch.multiple(gigatoken, _REFERENCE_BYTES=size, _FRAGMENT_BYTES=20 * size, _BYTES_AT_ONCE=900):
        rows, ending = [reference(text) for text in texts], replace(tokenizer, roles={"eos": 7})
        assert tokenizer.encode(texts).to_lists() == rows
        assert ending.encode_delimited(texts, "<u2").to_lists() == [[*row, 7] for row in rows]
        assert ending.encode_delimited(texts, "<i4", before=True).to_lists() == [[7, *row] for row in rows]


@pytest.mark.parametrize("run", ["a", "abAB", "字国é", "-.'😀", "0", "0129", " ", " \n", "ab-"])
def test_a_long_word_gets_the_reference_ids_from_windows(pair, run):
    tokenizer, reference = pair
    word = "".join(random.Random(0).choices(run, k=3001))
    texts = ["a", f"字\n{word}<b>", "", f"{word}\nA"]
    with patch.multiple(gigatoken, _FRAGMENT_BYTES=700, _OVERLAP_TOKENS=16):
        assert tokenizer.encode(texts).to_lists() == [reference(text) for text in texts]


def test_gigatoken_never_gets_a_long_word_whole(gpt2):
    tokenizer, word = load_tokenizer(gpt2), "".join(random.Random(0).choices("ACGT", k=20_000))
    call = gigatoken.FastEngine._call
    with (
        patch.object(gigatoken, "_FRAGMENT_BYTES", 2000),
        patch.object(gigatoken.FastEngine, "_call", autospec=True, side_effect=call) as calls,
    ):
        assert tokenizer.encode([word]).to_lists() == [reference_encoder(gpt2)(word)]
    assert max(len(each.args[1][0].as_py()) for each in calls.call_args_list) == 2000


def test_the_reference_gets_only_the_words_near_a_missing_byte(tmp_path):
    tokenizer = load_tokenizer(write_shape(tmp_path, **SHAPES["smollm2"]))
    texts, asked = ["1 ½ " * 500, "ab " * 5000 + "a\x04b" + " ab" * 5000], []

    def reference(some):
        asked.extend(some.to_pylist())
        return tokenizer.vocabulary().encode(some)

    rows = tokenizer.fast_engine().encode(as_text_array(texts), reference)
    assert rows.to_lists() == list(map(reference_encoder(tmp_path), texts))
    assert len(asked) == 1 and len(asked[0]) < 300


def test_an_added_token_for_whole_words_stays_on_the_reference(tmp_path, capsys):
    file = write_shape(tmp_path, **SHAPES["smollm2"]) / "tokenizer.json"
    definition = json.loads(file.read_bytes())
    definition["added_tokens"][-1]["single_word"] = True
    file.write_text(json.dumps(definition))
    assert load_tokenizer(file).encode(["a<b>"]).to_lists() == [reference_encoder(tmp_path)("a<b>")]
    assert "single_word" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "text", "stays_fast"),
    [
        ({"added": "cafe"}, "cafe\u0301 cafe", True),
        ({"added": "OK;"}, "O\u212a\u037e OK;", True),
        ({"added": "café"}, "cafe\u0301", False),
        ({"added": "a<"}, "a<b>", False),
        ({"added": "<b>a"}, "<b>a", False),
        ({"use_regex": True}, ".b ,B 'B", False),
    ],
)
def test_what_gigatoken_would_misread_gets_the_reference_ids(qwen_json, tmp_path, changes, text, stays_fast):
    built = tokenizers.Tokenizer.from_str(qwen_json)
    if "added" in changes:
        built.add_tokens([AddedToken(changes["added"], normalized=True)])
    else:
        built.pre_tokenizer = Sequence([built.pre_tokenizer[0], ByteLevel(add_prefix_space=False)])
    built.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode([text]).to_lists() == [built.encode(text).ids]
    assert tokenizer.fast == stays_fast


def test_threads_get_the_same_ids_as_they_turn_to_batches(tmp_path):
    tokenizer, draw = load_tokenizer(write_shape(tmp_path, **SHAPES["smollm2"])), random.Random(0)
    pieces = [["".join(draw.choices(BITS, k=count)) for count in (0, 300, 5)] for _ in range(40)]
    engine = gigatoken.FastEngine(tokenizer.vocabulary().parsed)
    with patch.object(gigatoken, "_BYTES_WORTH_BATCHES", 10_000), ThreadPoolExecutor(3) as pool:
        rows = list(pool.map(engine.encode, map(as_text_array, pieces), [tokenizer.vocabulary().encode] * 40))
    reference = reference_encoder(tmp_path)
    assert [each.to_lists() for each in rows] == [list(map(reference, texts)) for texts in pieces]
    assert engine._uses_batches


def test_a_forked_child_encodes_without_its_parents_threads(gpt2, prose, monkeypatch):
    tokenizer, texts = load_tokenizer(gpt2), prose[:10] * 300
    monkeypatch.setattr(tokenizer.fast_engine(), "_uses_batches", True)
    expected = tokenizer.encode(texts).ids

    def check():
        assert (tokenizer.encode(texts).ids == expected).all()

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
