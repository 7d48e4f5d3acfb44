"""Hash a file or a folder as DVC does, from its bytes and never from DVC's record of their dates."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from corpusmill.core.parallel import thread_map


def dvc_hash(path: Path) -> str:
    if not path.is_dir():
        return file_hash(path, "md5")
    from dvc.fs import localfs
    from dvc.ignore import DvcIgnoreFilter

    folder = os.path.abspath(path)  # noqa: PTH100  # DVC's rules go by the path as written, links and all
    files = DvcIgnoreFilter(localfs, str(Path.cwd())).find(localfs, folder)
    names = [Path(file).relative_to(folder).as_posix() for file in files]
    hashes = thread_map(partial(file_hash, algorithm="md5"), (path / name for name in names))
    return folder_hash(dict(zip(names, hashes, strict=True)))


def folder_hash(files: Mapping[str, str]) -> str:
    """From the MD5 of each file, by its path in the folder."""
    listing = [{"md5": files[name], "relpath": name} for name in sorted(files)]
    return hashlib.md5(json.dumps(listing).encode(), usedforsecurity=False).hexdigest() + ".dir"


def file_hash(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
