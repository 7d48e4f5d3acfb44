import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.artifacts.chat_sets import pack


def naive_best_fit(lengths, capacity):
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row in rows if sum(row) + length <= capacity]
        if fitting:
            max(fitting, key=sum).append(length)
        else:
            rows.append([length])
    return rows


@given(st.lists(st.integers(1, 30), max_size=80), st.integers(30, 70))
def test_rows_are_as_full_as_those_of_a_naive_best_fit(lengths, capacity):
    rows = pack(np.array(lengths, np.int64), capacity).to_lists()
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    totals = sorted(sum(lengths[index] for index in row) for row in rows)
    assert totals == sorted(map(sum, naive_best_fit(lengths, capacity)))


def test_an_example_goes_to_the_fullest_row_with_room_not_the_first():
    assert pack(np.array([7, 4, 4, 2]), 10).to_lists() == [[0], [1, 2, 3]]
