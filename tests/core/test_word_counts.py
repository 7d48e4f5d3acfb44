import random
from collections import Counter

from corpusmill.bpe import merges
from corpusmill.core.arrays import as_text_array


def test_parts_that_are_added_in_several_steps_give_the_counts_of_all_words(monkeypatch):
    monkeypatch.setattr(merges, "_FEW_WORDS", 0)
    generator = random.Random(0)
    words = ["".join(generator.choices("a\x00ÿ", k=generator.randint(1, 10))) for _ in range(3000)]
    batches = (as_text_array(words[start : start + 100]) for start in range(0, len(words), 100))
    total = merges.sum_word_counts(merges.count_distinct([batch]) for batch in batches)
    counted = zip(total.words.to_pylist(), total.counts.tolist(), strict=True)
    assert sorted(counted) == sorted(Counter(words).items())
