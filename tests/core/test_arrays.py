import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.arrays import Ragged, as_text_array, text_buffers, texts_from
from corpusmill.core.errors import printable


@given(st.lists(st.lists(st.integers(0, 65535), max_size=5), min_size=1, max_size=6), st.data())
def test_ragged_rows_act_like_lists(rows, data):
    wide = Ragged.from_lists(rows)
    ragged = Ragged(wide.ids.astype(data.draw(st.sampled_from([np.uint16, np.int32]))), wide.offsets)
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1)))
    assert ragged.take(chosen).to_lists() == [rows[index] for index in chosen]
    assert ragged.delimited(65535).to_lists() == [[*row, 65535] for row in rows]
    assert ragged.rows(1, len(rows)).delimited(0, before=True).to_lists() == [[0, *row] for row in rows[1:]]
    assert Ragged.concatenate([ragged, ragged]).to_lists() == rows * 2


@given(st.lists(st.text(max_size=5), max_size=6), st.integers(0, 3))
def test_a_slice_of_texts_survives_its_buffers(texts, start):
    assert texts_from(*text_buffers(as_text_array(texts)[start:])).to_pylist() == texts[start:]


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\u202eé\n") == "a\\x1b[2J\\r\\u202eé\n"
