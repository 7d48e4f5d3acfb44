from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.inspect.diff_contents import RowChange
from corpusmill.inspect.diff_revisions import metric_changes, setting_changes

KEYS = st.lists(st.sampled_from([0, 1, 2, 3, 2**63, 2**64 - 2, 2**64 - 1]))


@given(KEYS, KEYS)
def test_rows_are_matched_as_multisets(old, new):
    change = RowChange.between(np.array(old, np.uint64), np.array(new, np.uint64))
    assert Counter(old[row] for row in change.removed) == Counter(old) - Counter(new)
    assert Counter(new[row] for row in change.added) == Counter(new) - Counter(old)
    assert change.common == (Counter(old) & Counter(new)).total()


def test_a_setting_that_is_null_differs_from_one_that_is_absent():
    old, new = {"a": {"rows": 5, "gone": {"path": "x"}}}, {"a": {"rows": None}}
    assert list(setting_changes(old, new)) == ["a.rows: 5 -> null", 'a.gone: {"path": "x"} -> (none)']


def test_a_new_drop_reason_counts_from_zero():
    old, new = {"dropped": {}}, {"dropped": {"blank": 1200}}
    assert list(metric_changes(old, new)) == ["dropped.blank: 0 -> 1,200"]
