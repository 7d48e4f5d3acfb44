import json
import pickle
import re
import shutil
from itertools import product

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings

from corpusmill.ascii.bundle import Vocabulary, encode, load_bundle
from corpusmill.ascii.folding import fold
from corpusmill.bpe import gigatoken
from corpusmill.core.errors import CorpusmillError
from corpusmill.tokens.tokenizer import load_tokenizer
from tests.ascii import naive


@pytest.fixture(scope="module")
def bundle(bundle_folder):
    return load_bundle(bundle_folder)


@pytest.fixture(scope="module")
def plain(bundle_folder):
    return tokenizers.Tokenizer.from_file(str(bundle_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def naive_encode(bundle):
    return naive.encoder(bundle.vocabulary.merges)


def test_real_text_encodes_alike_everywhere(bundle, plain, naive_encode, prose):
    texts = [*prose[100:160], "", "'station 'the we'llow 'rest 'ment 'did 'very"]
    expected = list(map(naive_encode, texts))
    assert [ids.tolist() for ids in bundle.encode_batch(texts)] == expected
    assert [encoded.ids for encoded in plain.encode_batch(texts)] == expected
    assert bundle.encode_batch([]) == []


@settings(max_examples=400)
@given(naive.awkward_texts)
def test_awkward_text_encodes_alike_everywhere(bundle, plain, naive_encode, text):
    ids = bundle.encode(text)
    assert ids == naive_encode(text) == plain.encode(text).ids
    assert bundle.decode(ids) == fold(text) == plain.decode(ids)


def test_tokenizer_json_agrees_on_every_code_point(bundle, plain):
    # Between digits, where a character that vanishes, a space and a marked number all differ.
    texts = ["1".join(naive.EVERY_CHARACTER[at : at + 4096]) + "1" for at in range(0, 0x110000, 4096)]
    expected = [ids.tolist() for ids in bundle.encode_batch(texts)]
    assert [encoded.ids for encoded in plain.encode_batch_fast(texts)] == expected


def test_tokenizer_json_agrees_on_a_character_at_the_start(bundle, plain):
    texts = [chr(code) + "a" for code in range(0x3400)]
    expected = [ids.tolist() for ids in bundle.encode_batch(texts)]
    assert [encoded.ids for encoded in plain.encode_batch(texts)] == expected


@pytest.mark.parametrize("characters", ["1.²₂½⒈⑴a", "a \n\r$\u200b²"])
def test_every_short_mix_of_numbers_or_white_space_encodes_alike(bundle, plain, naive_encode, characters):
    texts = ["".join(mix) for length in range(5) for mix in product(characters, repeat=length)]
    expected = list(map(naive_encode, texts))
    assert [ids.tolist() for ids in bundle.encode_batch(texts)] == expected
    assert [encoded.ids for encoded in plain.encode_batch(texts)] == expected


def test_a_typed_special_token_stays_text(bundle, plain, bundle_folder):
    text = "<pad><bos> <eos><unk>\x00\x01\x02\x03"
    ids = bundle.encode(text)
    assert bundle.decode(ids) == "(pad)(bos) (eos)(unk)"
    assert plain.encode(text).ids == ids
    for path in (bundle_folder, bundle_folder / "tokenizer.json"):
        assert load_tokenizer(path).encode([text]).to_lists() == [ids]


@pytest.mark.parametrize("file", ["", "tokenizer.json"])
def test_a_tokenizer_setting_can_name_a_bundle(bundle, bundle_folder, prose, file):
    tokenizer = pickle.loads(pickle.dumps(load_tokenizer(bundle_folder / file)))
    assert (tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (0, 1, 2, 500)
    rows = tokenizer.encode(prose[:5])
    assert rows.ids.dtype == np.int32
    assert rows.to_lists() == [bundle.encode(text) for text in prose[:5]]
    assert tokenizer.decode([1, *bundle.encode("The end"), 2]) == "<bos>the end<eos>"
    assert tokenizer.vocabulary().piece(bundle.token_to_id["the"]) == b"the"


@settings(max_examples=150)
@given(naive.awkward_texts)
def test_a_head_cut_before_white_space_starts_the_whole_texts_ids(bundle, text):
    whole = bundle.encode(text)
    for cut in re.finditer("[ \n]", text):
        head = bundle.encode(text[: cut.start()])
        assert whole[: len(head)] == head


def refusing(definition):
    raise ValueError("unsupported")


@pytest.mark.parametrize("engine", [refusing, lambda definition: lambda folded: np.zeros(1, np.int32)])
def test_falls_back_when_gigatoken_refuses_or_differs(bundle, prose, monkeypatch, capsys, engine):
    monkeypatch.setattr("corpusmill.ascii.bundle._gigatoken", engine)
    monkeypatch.setattr("corpusmill.ascii.bundle._REFERENCE_BYTES", 3000)
    monkeypatch.setattr(gigatoken, "_pool", gigatoken._Pool())
    merges = bundle.vocabulary.merges
    rows = encode(Vocabulary(merges), prose[:9])
    assert rows.to_lists() == list(map(naive.encoder(merges), prose[:9]))
    assert "gigatoken can't be used" in capsys.readouterr().err


def test_a_bundle_pickles_after_use(bundle):
    ids = bundle.encode("Hello")
    assert pickle.loads(pickle.dumps(bundle)).encode("Hello") == ids


@pytest.mark.parametrize("token", [-100, 500])
def test_decoding_an_unknown_id_is_an_error(bundle, token):
    with pytest.raises(CorpusmillError, match=f"id {token} is outside"):
        bundle.decode([40, token])


def test_one_text_is_not_a_batch(bundle):
    with pytest.raises(TypeError, match="list of texts"):
        bundle.encode_batch("hello")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", lambda stored: stored | {"bundle_version": 10}, "format version 10"),
        ("manifest.json", lambda stored: [], "no bundle_version"),
        ("vocab.json", lambda stored: [], "needs token_to_id"),
        ("vocab.json", lambda stored: stored | {"merges": stored["merges"][:-1]}, "does not follow"),
        ("vocab.json", lambda stored: stored | {"merges": stored["merges"][::-1]}, "no new piece"),
    ],
)
def test_a_changed_file_is_refused(bundle_folder, tmp_path, name, change, message):
    file = shutil.copytree(bundle_folder, tmp_path / "copy") / name
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    with pytest.raises(CorpusmillError, match=message):
        load_bundle(file.parent)


def test_cut_off_statistics_are_refused(bundle_folder, tmp_path):
    file = shutil.copytree(bundle_folder, tmp_path / "copy") / "pair_stats.npz"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(CorpusmillError, match=r"pair_stats\.npz is not part of a whole"):
        _ = load_bundle(file.parent).pair_stats
