"""Tell our files at an output path from the user's, since DVC deletes both before it runs a stage.

A file may go if a stage wrote it, or if DVC or git can bring it back. A stage leaves a receipt with the size
and date of each file, so most builds look no further. A file that DVC has put in place since, such as by
`dvc pull`, is held to dvc.lock and DVC's cache once, and then gets a receipt too.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import before_publishing, before_stopping, file_hash, unfinished
from corpusmill.project.lock import Run, read_lock
from corpusmill.project.stores import DvcCache, git

_RECEIPTS = Path(".dvc/tmp/corpusmill-written")
_LITTER = re.compile(r"\.DS_Store|\..+\.unfinished")
_MOST_NAMED = 20
_BLOCK_BYTES = 1 << 20
_SMALL_BYTES = 1 << 20  # Up to this size, a file is quick to hash and may have been edited by hand.


def foreign_files(outputs: Iterable[Path]) -> list[Path]:
    """Find the files at these output paths that we did not write, and that nothing could bring back."""
    try:
        doubted = [output for output in outputs if not all(map(_has_receipt, _files_of(output)))]
        if not doubted:
            return []
        runs, cache = list(read_lock().values()), DvcCache()
        return sorted({file for output in doubted for file in _foreign_files(output, runs, cache)})
    except OSError as error:
        raise CorpusmillError(
            f"{error.filename} can't be read ({error.strerror}). Mend that, and run this again."
        ) from None


def refuse_foreign_files(outputs: Iterable[Path]) -> None:
    """Stop before these output paths are replaced, if that would delete a file that we did not write."""
    if foreign := foreign_files(outputs):
        listing = "".join(f"\n  {file.as_posix()}" for file in foreign[:_MOST_NAMED])
        if len(foreign) > _MOST_NAMED:
            listing += f"\n  and {len(foreign) - _MOST_NAMED:,} more"
        raise CorpusmillError(
            f"The build would delete these files, which are not as corpusmill wrote them:{listing}\n"
            "Move those that you want out of data/ and metrics/, and correct any path in params.yaml that "
            "names them. Delete the others, then build again."
        )


@contextmanager
def publishing(persistent: Collection[Path]) -> Iterator[None]:
    """Leave a receipt for all that the block publishes, and let it replace all persistent outputs or none.

    DVC leaves those in place. Each moves aside only as its successor is published, and moves back on a fault.
    """
    refuse_foreign_files(persistent)
    waiting = set(persistent)
    with ExitStack() as removals, ExitStack() as undoing:

        def make_way(finished: Path, path: Path) -> None:
            if path not in waiting:
                write_receipts(finished, path)
                return
            refuse_foreign_files(waiting)
            waiting.remove(path)
            write_receipts(finished, path)
            old = removals.enter_context(unfinished(path.with_name(f"{path.name}.old")))
            if os.path.lexists(path):
                path.rename(old)
            undoing.callback(_put_back, old, path)

        before_publishing.append(make_way)
        before_stopping.append(undoing.close)
        yield
        # DVC would record what an earlier run left as this run's.
        if left := sorted(filter(Path.exists, waiting)):
            raise CorpusmillError(
                f"The stage did not replace {left[0].as_posix()}, which an earlier build wrote. "
                "If your edit of its script writes there by itself, delete that before each build."
            )
        undoing.pop_all()


def _put_back(old: Path, path: Path) -> None:
    with unfinished(path.with_name(f"{path.name}.new")) as new:
        if os.path.lexists(path):
            path.rename(new)
        if os.path.lexists(old):
            old.rename(path)
            write_receipts(path, path)


def damaged_with_cache(output: Path, md5: str) -> list[str]:
    """Name each file of a locked output whose copy in DVC's cache is damaged, and that copy.

    DVC trusts a read-only file in its cache, so neither a checkout nor a rebuild would replace it.
    """
    if not Path(".dvc").is_dir():
        return []
    cache, found = DvcCache(), []
    for file, locked in cache.files_of(output, md5).items():
        if (copy := cache.path(locked)).is_file() and file_hash(copy, "md5") != locked:
            found += [file.as_posix(), copy.as_posix()]
    return found


def drop_spoiled_copies(outputs: Collection[Path]) -> None:
    """Remove from DVC's cache each file that was written to through a link at one of these outputs.

    DVC would put it in the place of a rebuilt file. A good one gets a receipt, so it is hashed only once.
    """
    cache = DvcCache()
    locked = (each for run in read_lock().values() for each in run.outs.items() if each[0] in outputs)
    for file, md5 in chain.from_iterable(cache.files_of(*each).items() for each in locked):
        if _has_receipt(file) or not (copy := cache.path(md5)).is_file() or _has_receipt(copy):
            continue
        if file.exists() and not file.samefile(copy):
            continue
        if file_hash(copy, "md5") == md5:
            write_receipts(copy, copy)
        else:
            copy.unlink()
            warn(f"{file.as_posix()} was changed in DVC's cache too, so that copy is removed.")


def remove_output(output: Path) -> list[Path]:
    """Remove what we wrote at an output path, and return the files that stay."""
    if output.is_symlink():
        output.unlink()
        return []
    kept = foreign_files([output])
    spared = {each for file in kept for each in (file, *file.parents)}
    for path in sorted({output, *output.rglob("*")} - spared, reverse=True):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()
    return kept


def write_receipts(finished: Path, path: Path) -> None:
    """Note each file that `path` is about to get, as DVC records no stage that is killed or run by hand."""
    if any(map(_LITTER.fullmatch, path.parts)):
        return
    with suppress(OSError):  # The build matters more than its receipts.
        _RECEIPTS.mkdir(parents=True, exist_ok=True)
        for file in finished.rglob("*") if finished.is_dir() else [finished]:
            _receipt_path(path / file.relative_to(finished)).write_bytes(_size_and_date(file))


def _foreign_files(output: Path, runs: list[Run], cache: DvcCache) -> list[Path]:
    """Find the user's files at one output path, and give the others receipts."""
    files, makers = _files_of(output), [run for run in runs if output in run.outs]
    locked = defaultdict(list)
    for run in makers:
        for file, md5 in cache.files_of(output, run.outs[output]).items():
            locked[file].append(md5)
    # Hashing a large folder would take minutes. If its size and count are as locked, nothing was added.
    size = sum(file.stat().st_size for file in files)
    if output.is_dir() and any(run.sizes[output] == (size, len(files)) for run in makers):
        for file in files:
            if not locked or (file in locked and file.stat().st_size > _SMALL_BYTES):
                write_receipts(file, file)
    return [file for file in files if not (_has_receipt(file) or _is_replaceable(file, locked[file], cache))]


def _is_replaceable(file: Path, locked_md5s: list[str], cache: DvcCache) -> bool:
    md5 = file_hash(file, "md5")
    if md5 in locked_md5s or cache.path(md5).is_file():
        write_receipts(file, file)
        return True
    if file.is_relative_to(layout.METRICS) and _came_from_git(file):
        return True
    return _is_card(file) or any(_is_cut_short(file, cache.path(each)) for each in locked_md5s)


def _files_of(output: Path) -> list[Path]:
    paths = output.rglob("*") if output.is_dir() else [output]
    return [path for path in paths if path.is_file() and not any(map(_LITTER.fullmatch, path.parts))]


def _is_cut_short(file: Path, original: Path) -> bool:
    """Tell whether a file is only the start of the original, as an interrupted copy leaves it."""
    if not original.is_file():
        return False
    with file.open("rb") as found, original.open("rb") as expected:
        blocks = iter(lambda: found.read(_BLOCK_BYTES), b"")
        return all(block == expected.read(len(block)) for block in blocks)


def _is_card(file: Path) -> bool:
    """Tell a source's card by its content, since an upgraded dvc.lock may lack the stage that wrote it."""
    if file.is_relative_to(layout.CARDS.parent):
        with suppress(ValueError, AttributeError, RecursionError):
            return bool(json.loads(file.read_bytes()).keys() >= {"format_version", "sha256"})
    return False


def _came_from_git(file: Path) -> bool:
    """Tell whether git holds these bytes, or has marked a merge conflict in them."""
    if re.search(rb"^<{7} ", file.read_bytes(), re.MULTILINE):
        return True
    blob = git("hash-object", "--", file)
    return blob is not None and git("cat-file", "-e", blob.decode().strip()) is not None


def _has_receipt(file: Path) -> bool:
    try:
        return _receipt_path(file).read_bytes() == _size_and_date(file)
    except OSError:
        return False


def _receipt_path(file: Path) -> Path:
    return _RECEIPTS / hashlib.sha256(os.fsencode(os.path.relpath(file))).hexdigest()[:32]


def _size_and_date(file: Path) -> bytes:
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns}".encode()
