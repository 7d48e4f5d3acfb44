"""Leave the large parts of a worker's result on shared storage, for the worker that needs them next.

Work wraps such a part in `Bulk`, and is then the same wherever it runs. The files lie in the stage's scratch
folder, and go with it.
"""

import io
import mmap
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_ALIGNMENT = 64  # of a buffer in a file, as Arrow prefers it
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Bulk(Generic[Value]):
    """A value that the stage only passes on. It is held in memory, unless a worker has parked it."""

    held: Value | None = None
    path: str = ""  # of its file, if it is parked

    def get(self) -> Value:
        """Return the value. The arrays of a parked one are mapped, so only the parts in use are read."""
        if not self.path:
            assert self.held is not None
            return self.held
        with Path(self.path).open("rb") as file:
            content, spans = pickle.load(file)
            start = _aligned(file.tell())
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))[start:]
        value: Value = pickle.loads(content, buffers=[mapped[first:end] for first, end in spans])
        return value


def park(value: Value, folder: Path) -> Bulk[Value]:
    """Write a value to a file. Its name is new, since a piece whose worker died is run again."""
    buffers, spans, end = list[pickle.PickleBuffer](), [], 0
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
    for buffer in buffers:
        spans.append((first := _aligned(end), end := first + buffer.raw().nbytes))
    with (path := folder / os.urandom(8).hex()).open("xb") as file:
        pickle.dump((content, spans), file)
        for buffer in buffers:
            file.write(bytes(_aligned(file.tell()) - file.tell()))
            file.write(buffer.raw())
    return Bulk(path=str(path))


def pack(value: object, folder: Path) -> bytes:
    """Pickle and compress a message to or from a worker, and park each `Bulk` in it."""

    class Parker(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, Bulk) and not part.path:
                return Bulk, (None, park(part.held, folder).path)
            return NotImplemented

    Parker(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return compressed(content.getbuffer(), "zstd")


def unpack(message: bytes) -> Any:
    return pickle.loads(decompressed(message, "zstd"))


def compressed(content: bytes | memoryview, codec: str) -> bytes:
    """Compress bytes, and put their length first, since Arrow needs it to unpack them."""
    import pyarrow as pa  # `check` can spare this import.

    packed: bytes = pa.compress(content, codec, asbytes=True)
    return len(content).to_bytes(_LENGTH_BYTES, "little") + packed


def decompressed(body: bytes, codec: str) -> Any:
    import pyarrow as pa

    length = int.from_bytes(body[:_LENGTH_BYTES], "little")
    return pa.decompress(memoryview(body)[_LENGTH_BYTES:], length, codec)


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
