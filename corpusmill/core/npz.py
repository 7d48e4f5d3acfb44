"""Write an .npz file as `np.savez` does from Python 3.11.4 on, with the same bytes on every version.

Before 3.11.4, `zipfile` gave a zip64 member's own header an older version number and its real sizes.
"""

import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.files import atomic_file

_SIZES = slice(18, 26)  # in a member's own header
_SEE_ZIP64_FIELD = struct.pack("<2L", 0xFFFFFFFF, 0xFFFFFFFF)


class _Member(zipfile.ZipInfo):
    def FileHeader(self, zip64: bool | None = None) -> bytes:
        self.extract_version = self.create_version = zipfile.ZIP64_VERSION
        self.create_system = 3  # Unix, on Windows too
        header = bytearray(super().FileHeader(zip64))
        header[_SIZES] = _SEE_ZIP64_FIELD
        return bytes(header)


def write_npz(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Not compressed: that takes longer than making the arrays, and its bytes depend on the system's zlib."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(_Member(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
