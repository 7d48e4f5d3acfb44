"""What `compare` trains on, and what it must not."""

from collections import Counter

import numpy as np
import pytest

from corpusmill.evaluate.passages import shuffled_passages
from corpusmill.evaluate.targets import (
    Encoding,
    TargetSource,
    choose_targets,
    draw,
    training_passages,
)
from tests.evaluate.test_artifact_sample import runs_of_words
from tests.helpers import make_snapshot


@pytest.fixture
def prose(prose):
    return [" ".join(text.split()) for text in prose]


@pytest.fixture
def drawn(tmp_path, small_pieces):
    """The texts that a model of bytes would train on."""

    def drawn(texts, scored, tokens=10**7):
        targets = choose_targets({"t": TargetSource(make_snapshot(tmp_path / "t", scored))}, Encoding(None))
        sample = draw(training_passages(make_snapshot(tmp_path / "s", texts)), targets, tokens)
        return [bytes(ids[1:]).decode(errors="ignore") for ids in sample.passages.to_lists()]

    return drawn


def test_copies_of_scored_text_are_left_out_and_a_quotation_costs_only_its_lines(drawn, prose):
    scored = [*prose[:5], " ".join(prose[5:12])]
    words = prose[1].split()
    planted = [
        prose[0],
        " ".join("edited" if n % 40 == 39 else word.upper() for n, word in enumerate(words)),
        prose[9],  # from the middle of a scored document
        "\n".join([prose[100], prose[101], prose[2], prose[102], prose[103], prose[104]]),
        "\n".join([prose[105], " ".join(words[:6]), " ".join(words[6:13]) + ".", "The end."]),
    ]
    untouched = f"{prose[106]} {' '.join(words[:12])}"
    texts = drawn([*planted, untouched], scored)
    assert not set().union(*map(runs_of_words, texts)) & set().union(*map(runs_of_words, scored))
    assert {untouched, f"{prose[105]} The end."} <= set(texts)
    assert any(f"{prose[101]} {prose[102][:100]}" in text for text in texts)


def test_a_long_system_prompt_costs_a_chat_only_that_line(drawn, prose):
    answers = [f"{number}. {text[:300].strip()}" for number, text in enumerate(prose[1:20])]
    chats = [f"{prose[0]}\n{answer}" for answer in answers]
    assert set(drawn([*chats[5:], chats[0].upper()], chats[:5])) == set(answers[5:])


def test_a_sample_is_spread_over_the_source_and_does_not_depend_on_its_order(drawn, prose):
    texts = drawn(prose[10:], prose[:5], 60_000)
    rows = [prose.index(text) for text in texts if text in prose]
    assert sum(len(text.encode()) + 1 for text in texts) == 60_000
    assert min(rows) < 100 and max(rows) > 500
    assert drawn(prose[:9:-1], prose[:5], 60_000) == texts


def test_a_sample_repeats_itself_as_the_whole_source_does(drawn, prose):
    boilerplate = " ".join(["This page could not be found."] * 40)
    counts = Counter(drawn(prose[10:210] * 3 + [boilerplate] * 1600, prose[:5], 600_000)[:-1])
    assert 0.6 < counts.pop(boilerplate) * len(boilerplate) / 600_000 < 0.8  # of the source: 0.68
    assert Counter(counts.values())[3] >= len(counts) - 1


def test_passages_are_cut_between_characters_and_lose_nothing(tmp_path, small_pieces):
    texts = ["a" + "😀" * 3000, "日本語" * 2000, "é" * 50, "short"] * 2
    passages = shuffled_passages(make_snapshot(tmp_path / "s", texts), 101, "test")
    parts, joined = passages.read(), [""] * len(texts)
    parts.validate(full=True)
    for place in np.lexsort((passages.parts, passages.rows)):
        joined[passages.rows[place]] += parts[place].as_py()
    assert joined == texts


def test_a_target_of_few_long_documents_counts_documents_and_not_passages(prose, tmp_path):
    texts = [" ".join(prose[start : start + 12]) for start in (0, 12, 24)]
    targets = choose_targets({"t": TargetSource(make_snapshot(tmp_path / "t", texts))}, Encoding(None))
    assert len(targets.unit_sizes) > 3
    assert targets.sizes()[0]["documents"] == 3
