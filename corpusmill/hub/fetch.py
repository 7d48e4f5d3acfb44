"""Snapshot a dataset on the Hub, downloading only the blocks that are read."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.hub import cache
from corpusmill.hub.client import FileLink, HubClient, explained, hub_client
from corpusmill.hub.datasets import PARTIAL, Listing, list_files, with_card_options
from corpusmill.readers.downloads import BLOCK, Downloads
from corpusmill.readers.files import SourceFile
from corpusmill.readers.shuffle import in_reading_order
from corpusmill.readers.source import Chosen, SnapshotWriter, snapshot_files
from corpusmill.readers.splits import include_filter
from corpusmill.settings.inputs import HubSource


def fetch(
    settings: HubSource,
    folder: Path,
    *,
    commit: str | None = None,
    keep_rejected: bool = False,
    write: SnapshotWriter = snapshot_files,
) -> dict[str, Any]:
    """Write the dataset's snapshot to `folder`, and return its manifest.

    `commit` is what an earlier run found for the source's revision, which is then not resolved again.
    """
    key, tally = settings.key, Tally()
    with hub_client() as client:
        listing = list_files(settings, commit or settings.revision, client)
        if listing.unread_crawls and not settings.include:
            warn(
                f"{key}: {settings.dataset} also has WARC or WET files, which are not read. "
                'To read them and not its other files, set `include` to ["*.warc.gz"] or the like.'
            )
        names = in_reading_order(sorted(filter(include_filter(settings.include), listing.sizes)), settings)
        if not names:
            raise CorpusmillError(
                f"params.yaml: {key} has no files to read among the {len(listing.sizes)} of its split, "
                f"such as {next(iter(listing.sizes), 'none')}. Check its `split` and `include`."
            )
        settings = with_card_options(settings, listing.card_options)
        downloads = _HubDownloads(client, listing, names, settings, tally)
        files = [
            SourceFile(name, partial(downloads.open, index), listing.sizes[name], place=name)
            for index, name in enumerate(names)
        ]
        about = settings.model_dump(include={"dataset", "config", "split", "revision"})
        about |= {"config": listing.config, "commit": listing.commit, "files": len(names)}
        if listing.is_partial:
            about["partial"] = True
            if settings.max_documents is None and not settings.split.startswith(PARTIAL):
                raise CorpusmillError(
                    f"params.yaml: {key} asks for all of the split {settings.split}, but the Hub converted "
                    f"only its first 5 GB or so. To read that part, set `split: {PARTIAL}{settings.split}` "
                    "or `max_documents`. For all of it, read the dataset's own files."
                )
        return write(Chosen(files, settings, tally, about), folder, keep_rejected)


class _HubDownloads(Downloads):
    """Downloads whose blocks stay in a cache on disk, since a commit's files never change."""

    def __init__(
        self, client: HubClient, listing: Listing, names: Sequence[str], settings: HubSource, tally: Tally
    ) -> None:
        super().__init__({name: listing.sizes[name] for name in names}, settings, tally)
        self.client, self.listing = client, listing
        self.folder = cache.commit_folder(settings.dataset, listing.commit)
        self.links: dict[str, FileLink] = {}

    def get(self, index: int, start: int, end: int) -> bytes:
        repo, commit, name = self.listing.repo, self.listing.commit, self.names[index]
        url = hf_hub_url(repo, name, repo_type="dataset", revision=commit, endpoint=constants.ENDPOINT)
        link = self.links.setdefault(name, FileLink(self.client, url))
        with explained(self.settings.key, repo, commit):
            response = link.get({"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"})
            hf_raise_for_status(response)
        content: bytes = response.content
        if response.status_code == 200 and len(content) == self.sizes[index]:
            return content[start:end]  # A server may ignore the range.
        starts_right = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        if len(content) != end - start or not starts_right:
            raise CorpusmillError(
                f"{self.settings.key}: the Hub sent other bytes of {name} than were asked for. "
                "Check HF_ENDPOINT and any proxy."
            )
        return content

    def has(self, index: int, number: int) -> bool:
        path = self._path(index, number)
        return path.exists() and path.stat().st_size == min(BLOCK, self.sizes[index] - number * BLOCK)

    def store(self, index: int, number: int, block: bytes) -> None:
        try:
            cache.store(self._path(index, number), block)
        except OSError as error:
            raise CorpusmillError(
                f"Can't write the download cache ({error}). Free some space, or set HF_HOME."
            ) from None

    def load(self, index: int, number: int) -> bytes:
        return self._path(index, number).read_bytes()

    def _path(self, index: int, number: int) -> Path:
        return self.folder / cache.key(self.names[index], BLOCK) / str(number)
