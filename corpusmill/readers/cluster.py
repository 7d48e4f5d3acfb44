"""Let the workers of a Ray cluster read a source's files, a group each, if they share the stage's storage."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from corpusmill.chat.dataset_layouts import has_single_messages
from corpusmill.core.cluster import cluster_cores, shared_folder
from corpusmill.core.errors import warn
from corpusmill.core.outlines import outlined
from corpusmill.core.parallel import ordered_map
from corpusmill.readers.batches import RowBatch
from corpusmill.readers.files import SourceFile
from corpusmill.readers.formats import is_crawl
from corpusmill.readers.groups import Group, by_name
from corpusmill.settings.inputs import ReadSettings

_Version = tuple[int, int, int] | None
_Read = Callable[[list[Group]], Iterable[RowBatch]]


def suits_workers(files: Sequence[SourceFile], settings: ReadSettings) -> bool:
    """Tell whether workers should read these files. They would read far past where a budget ends."""
    if settings.max_documents or not all(file.path for file in files) or not shared_folder():
        return False
    # With few files, pages keep more cores busy if they are read here and sent out a batch at a time.
    has_pages = bool(settings.html) or any(is_crawl(file.name) for file in files)
    return not has_pages or len(list(by_name(files))) >= cluster_cores()


def read_by_workers(
    groups: Sequence[Group], read: _Read, setting: str
) -> Generator[list[RowBatch] | None, None, None]:
    """Yield each group's batches with outlines for their tables, or None if its worker lacks a file."""
    jobs = ((group, [_version(file) for file in group.files]) for group in groups)
    has_warned = False
    with closing(ordered_map(partial(_outlined_batches, read), jobs)) as results:
        for group, batches in zip(groups, results, strict=True):
            if batches is None and not has_warned:
                has_warned = True
                warn(
                    f"{setting}: a Ray worker can't reach {group.files[0].name}, so this machine reads it, "
                    "and any others like it. To spread the reading, give them the same path on every node."
                )
            yield batches


def _outlined_batches(read: _Read, job: tuple[Group, list[_Version]]) -> list[RowBatch] | None:
    group, versions = job
    if None in versions or versions != [_version(file) for file in group.files]:
        return None
    batches = []
    for batch in read([group]):
        if batch.table is not None and len(batch.table) and not has_single_messages(batch.table):
            batch.table = outlined(batch.table)
        batches.append(batch)
    return batches


def _version(file: SourceFile) -> _Version:
    """Tell a file from another that a node has at its path. No copy can be given its time of last change."""
    try:
        status = Path(file.path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
