"""Keep remembered results in the project, a file for each, within a bound on their size.

A result is a pickle, so each file is signed with a secret that lies outside the project. One that is damaged,
or that came with someone else's copy of the project, fails that check and is never unpickled. No fault of the
disk stops a stage: the work is then done again.
"""

import hmac
import math
import os
import pickle
import re
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from corpusmill.core.bulk import compressed, decompressed
from corpusmill.core.errors import CorpusmillError

FOLDER = Path(".dvc/tmp/corpusmill-memo")  # Git and DVC ignore .dvc/tmp in every project.

_DEFAULT_BOUND = "20GB"
_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SHARE_OF_DISK = 4  # The store takes at most one part in so many of the room that the outputs could have.
_SURVEYS = 16  # of the folder while it fills, by which a stage learns of what another has written
_BLOCK_BYTES = 4096  # what a file takes at the least
_DAYS_IN_USE = 60  # A stage that has not run for so long may have left the project.
_SECRET_BYTES = _SIGNATURE_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")  # The suffix marks one that is being written.


def open_store() -> "Store | None":
    """Return the project's store, unless `CORPUSMILL_MEMO` is off or there is no place for the secret."""
    setting = os.environ.get("CORPUSMILL_MEMO", "").strip() or _DEFAULT_BOUND
    if setting.lower() == "off":
        return None
    if not (size := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([kmgt]b)", setting.lower())):
        raise CorpusmillError(
            f"CORPUSMILL_MEMO is {setting!r}. Set it to `off` or to a size such as 50GB, or unset it."
        )
    # DVC runs a queued experiment in a copy within the project, and they share one store.
    root = Path(Path.cwd().as_posix().partition("/.dvc/tmp/exps/")[0])
    try:
        return Store(root / FOLDER, int(float(size[1]) * _UNITS[size[2]]), _secret(root))
    except (OSError, RuntimeError):  # The second means that the user has no home folder.
        return None


def _secret(project: Path) -> bytes:
    """Return this user's secret, which is made on first use."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "corpusmill", "memo.key")
    if path.resolve().is_relative_to(project):
        raise OSError("a secret inside the project could have come with it")
    if not path.is_file() or path.stat().st_size != _SECRET_BYTES:
        _write(path, os.urandom(_SECRET_BYTES), mode=0o600)
    return path.read_bytes()


class Store:
    """One stage's use of the store. Its threads share this, and other stages may use the folder meanwhile.

    Room is made by deleting the results that have gone unused longest, but none that the last whole run of
    a stage used. Otherwise a pass that is larger than the bound would delete each result before its turn.
    """

    def __init__(self, folder: Path, bound: int, secret: bytes, room: float = 0, full: bool = False) -> None:
        self.folder, self._bound, self._secret = folder, bound, secret
        self._room, self._is_full = room, full  # the bytes that may be written before the next survey
        self._lock = threading.Lock()
        self.found: set[str] = set()
        self.computed: dict[str, int] = {}  # with the bytes that each result took

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a cluster's worker a store that never makes room. Only the stage knows what is in use."""
        return Store, (self.folder, self._bound, self._secret, math.inf, self._is_full)

    def load(self, key: str) -> Any:
        """Return a result, or None if it is missing or fails its check."""
        path = self.folder / key
        try:
            with path.open("rb") as file:
                signature = file.read(_SIGNATURE_BYTES)
                body = file.read(min(path.stat().st_size, self._bound))
        except OSError:
            return None
        if not hmac.compare_digest(signature, self._signature(key, body)):
            return None
        with suppress(OSError):
            os.utime(path)
        with self._lock:
            self.found.add(key)
        return pickle.loads(decompressed(body, "lz4"))

    def save(self, key: str, result: object) -> None:
        """Store a result, if there is room."""
        with self._lock:
            self.computed[key] = 0
        if self._is_full:
            return
        body = compressed(pickle.dumps(result, pickle.HIGHEST_PROTOCOL), "lz4")
        self.computed[key] = size = max(_SIGNATURE_BYTES + len(body), _BLOCK_BYTES)
        with suppress(OSError):
            if self._admits(size):
                _write(self.folder / key, self._signature(key, body), body)

    def adopt(self, found: set[str], computed: dict[str, int]) -> None:
        """Count what a cluster's worker has used, and delete what it wrote if there is no room for that."""
        with self._lock:
            self.found |= found
            self.computed |= computed
        for key, size in computed.items():
            with suppress(OSError):
                if self._is_full or not self._admits(size):
                    (self.folder / key).unlink()

    def finish(self, stage: str) -> None:
        """Record which results a stage has used, once it has run to its end, and tell the user."""
        if not (used := self.found.union(self.computed)):
            return
        with suppress(OSError):
            _write(self.folder / f"{stage}.used", "\n".join(used).encode())
            self._make_room(0)  # The bound may have been lowered.
        if reused := len(used) - len(self.computed):
            print(f"{stage}: {reused:,} of {len(used):,} pieces of work were remembered.", file=sys.stderr)
        if self._is_full:
            print(
                f"{stage}: not all of its work could be remembered. For more room, raise CORPUSMILL_MEMO "
                f"from {self._bound / 1e9:g}GB, or free some of the disk.",
                file=sys.stderr,
            )

    def _admits(self, size: int) -> bool:
        """Take room for a result, if there is any."""
        with self._lock:
            if size > self._room:
                self._room = self._make_room(size)
            if size > self._room:
                self._is_full = True
                return False
            self._room -= size
            return True

    def _signature(self, key: str, body: bytes) -> bytes:
        signer = hmac.new(self._secret, key.encode(), "sha256")
        signer.update(body)
        return signer.digest()

    def _make_room(self, size: int) -> int:
        """Delete results until `size` bytes and some more would fit, and return how many may be written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        entries, in_use = [], self.found.union(self.computed)
        for file in os.scandir(self.folder):
            with suppress(OSError):  # Another stage has just deleted it.
                status = file.stat(follow_symlinks=False)
                if _ENTRY.fullmatch(file.name):
                    entries.append((status.st_mtime, file.name, max(status.st_size, _BLOCK_BYTES)))
                elif file.name.endswith(".used") and time.time() - status.st_mtime < _DAYS_IN_USE * 86400:
                    with Path(file).open("rb") as names:
                        in_use.update(names.read(status.st_size).decode(errors="replace").split())
        total = sum(taken for _, _, taken in entries)
        bound = min(self._bound, (shutil.disk_usage(self.folder).free + total) // _SHARE_OF_DISK)
        wanted = size and max(size, bound // _SURVEYS)
        for _, name, taken in sorted(entries, key=lambda entry: (entry[1] in in_use, entry)):
            if total + (0 if name in in_use else wanted) <= bound:
                break
            with suppress(OSError):
                (self.folder / name).unlink()
                total -= taken
        return min(wanted, bound - total)


def _write(path: Path, *parts: bytes, mode: int = 0o666) -> None:
    """Write a file atomically. Unlike an output, it may have several writers at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(parts)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
