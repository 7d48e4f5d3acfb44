import random

from corpusmill.ascii.folding import fold_batch
from corpusmill.ascii.passes import learn_vocabulary
from corpusmill.ascii.words import count_words


def test_merges_are_learned_from_the_start_of_an_overlong_word(prose, capsys):
    def merges(word):
        return learn_vocabulary(count_words(fold_batch([*prose[:20], word])), size=200).merges

    word = "".join(random.Random(0).choices("ACGT", k=50_000))
    expected = merges(word[:4096])
    assert capsys.readouterr().err == ""
    assert merges(word) == expected != merges("")
    assert "words of over 4,096 characters (1 in all)" in capsys.readouterr().err
