"""Best-fit decreasing: whole examples, longest first, each into the fullest row that has room for it."""

from bisect import bisect_left, insort

import numpy as np

from corpusmill.core.arrays import Ids, Ragged, offsets_of


def pack(lengths: Ids, capacity: int) -> Ragged:
    """Rows of indices into `lengths`, each between 1 and `capacity`: ([2, 4, 3], 5) -> [[1], [2, 0]]

    Rows are kept by their free room, so a step searches at most `capacity` values, however many rows
    there are.
    """
    rooms: list[int] = []  # sorted: the keys of `rows_with_room`
    rows_with_room: dict[int, list[int]] = {}
    filled_rows, filled_counts = [], []
    row_count = 0
    sizes, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (best := bisect_left(rooms, length)) == len(rooms):
                row, room, row_count = row_count, capacity, row_count + 1
            else:
                room = rooms[best]
                row = rows_with_room[room].pop()
                if not rows_with_room[room]:
                    del rows_with_room[room], rooms[best]
            # The best row stays the best while it has room for this length.
            count = min(left, room // length)
            filled_rows.append(row)
            filled_counts.append(count)
            left -= count
            room -= count * length
            if room not in rows_with_room:
                insort(rooms, room)
            rows_with_room.setdefault(room, []).append(row)
    longest_first = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows = np.repeat(np.array(filled_rows, np.int64), filled_counts)
    return Ragged(longest_first[np.argsort(rows, kind="stable")], offsets_of(np.bincount(rows)))
