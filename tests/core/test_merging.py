import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from corpusmill.bpe import merges as merging
from corpusmill.core.arrays import Ragged, offsets_of


def one_merge_at_a_time(counted, alphabet, min_count):
    tokens, merges = list(alphabet), []
    words = {word: list(word) for word in counted}
    while True:
        pairs = Counter()
        for word, parts in words.items():
            for pair in pairwise(parts):
                pairs[pair] += counted[word]
        most = max(pairs.values(), default=0)
        if most < min_count:
            return merges, [sum(words[w].count(token) * counted[w] for w in words) for token in tokens]
        best = min((pair for pair in pairs if pairs[pair] == most), key=lambda p: [*map(tokens.index, p)])
        merges.append(best)
        tokens.append("".join(best))
        for parts in words.values():
            for at in range(len(parts)):
                if tuple(parts[at : at + 2]) == best:
                    parts[at : at + 2] = [tokens[-1]]


@pytest.mark.parametrize("shortlist", [3, 2048])
@pytest.mark.parametrize("alphabet", ["a", "ab", "abcd", "abcdefghijkl"])
def test_rounds_of_merges_equal_one_merge_at_a_time(monkeypatch, alphabet, shortlist):
    monkeypatch.setattr(merging, "_SHORTLIST", shortlist)
    generator = random.Random(alphabet)
    for _ in range(20):
        words = ["".join(generator.choices(alphabet, k=generator.randint(1, 12))) for _ in range(12)]
        counted = {word: generator.choice([1, 1, 2, 255, 2**33]) for word in words}
        letters = np.array([alphabet.index(letter) for word in counted for letter in word], np.uint8)
        spelled = Ragged(letters, offsets_of([len(word) for word in counted]))
        counts, min_count = np.array([*counted.values()]), generator.randint(1, 2)
        learned = merging.learn_bpe(spelled, counts, alphabet=alphabet, wanted=200, min_count=min_count)
        expected = one_merge_at_a_time(counted, alphabet, min_count)
        assert (learned.pairs, learned.token_counts.tolist()) == expected
