import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.curate.minhash import find_repeats
from corpusmill.matching.ngrams import MULTIPLIER

# Once multiplied, these differ only in the low bits, which the first sort gives up.
ALIKE = [number * pow(int(MULTIPLIER), -1, 2**64) % 2**64 for number in range(4)]


@given(st.lists(st.sampled_from([*ALIKE, 1, 2, 2**63, 2**64 - 1]), max_size=20))
def test_groups_equal_those_of_a_dictionary(hashes):
    places = {}
    for place, value in enumerate(hashes):
        places.setdefault(value, []).append(place)
    repeats = find_repeats(np.array(hashes, np.uint64))
    groups = [group.tolist() for group in np.split(repeats.places, np.cumsum(repeats.sizes))[:-1]]
    assert sorted(groups) == [group for group in places.values() if len(group) > 1]
    assert repeats.firsts.tolist() == [group[0] for group in groups]
    assert repeats.laters.tolist() == [place for group in groups for place in group[1:]]
