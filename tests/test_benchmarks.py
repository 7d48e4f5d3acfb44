import numpy as np
import pyarrow as pa
import pytest

from benchmarks.new_words import measure_growth, with_new_words, words_of
from benchmarks.table import Run, Table
from corpusmill.core.arrays import as_text_array


def test_rounds_print_as_medians_with_their_range_and_ratios_within_a_round():
    table = Table()
    for ours, theirs in ((1, 4), (2, 6), (4, 8)):
        table.add("task", Run(ours, 100 * ours), "peer", Run(theirs, 50))
        table.add_fact("right", "95%")
    assert table.take_lines() == [
        "| task | 2.00 s (1.00–4.00), 200 MB | peer | 6.00 s (4.00–8.00), 50 MB | 3.00 (2.00–4.00) |",
        "| right | 95% |  |  |  |",
    ]
    assert table.take_lines() == []


def test_copies_gain_about_as_many_words_as_more_of_the_text_would():
    letters = str.maketrans("0123456789", "abcdefghij")
    ranks = np.random.default_rng(0).zipf(1.6, (4, 100, 1000))
    parts = [as_text_array([" ".join(map(str, row)).translate(letters) for row in part]) for part in ranks]
    growth = measure_growth(parts[:1])
    copies = [parts[0], *(with_new_words(parts[0], copy, growth) for copy in (1, 2, 3))]
    real, made = (len(pa.chunked_array(map(words_of, each)).unique()) for each in (parts, copies))
    assert real > 2 * growth.distinct
    assert made == pytest.approx(real, rel=0.1)
