"""Remember which texts have been seen, in 16 bytes each. A Python set takes six times that."""

import numpy as np
from numpy.typing import NDArray


class SeenDigests:
    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []  # each is sorted, and at least twice as long as the next

    def add(self, digests: list[bytes]) -> NDArray[np.bool_]:
        """Take 128-bit digests, and say which of them come for the first time."""
        run, rows = np.unique(np.frombuffer(b"".join(digests), "S16"), return_index=True)
        for earlier in self._runs:
            unseen = earlier.take(np.searchsorted(earlier, run), mode="clip") != run
            run, rows = run[unseen], rows[unseen]
        while self._runs and len(self._runs[-1]) < 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")  # which merges sorted halves in linear time
        if len(run):
            self._runs.append(run)
        is_new = np.zeros(len(digests), bool)
        is_new[rows] = True
        return is_new
