"""Look up what Arrow's Unicode tables say of characters. They are pinned, and Python's are not."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, as_text_array, to_arrow, to_numpy

Value = TypeVar("Value")

_BLOCK = 256  # code points; no block has both surrogates and characters


class CharacterTable(Generic[Value]):
    """Arrow compiles a pattern anew for each call, which is slow. So results are kept, a block at a time."""

    def __init__(self, describe: Callable[[pa.Array], Iterable[Value]]) -> None:
        self._describe = describe
        self._known: dict[int, Value] = {}

    def look_up(self, points: NDArray[np.int32]) -> tuple[list[Value], Ids]:
        """The values of the distinct code points, and each point's place among them."""
        encoded = pc.dictionary_encode(to_arrow(points))
        distinct = to_numpy(encoded.dictionary).tolist()
        if blocks := {point // _BLOCK for point in distinct if point not in self._known}:
            new = [point for block in blocks for point in range(block * _BLOCK, (block + 1) * _BLOCK)]
            self._known.update(zip(new, self._describe(as_text_array(list(map(chr, new)))), strict=True))
        return [self._known[point] for point in distinct], to_numpy(encoded.indices)
