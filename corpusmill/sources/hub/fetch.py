"""Snapshot a dataset on the Hub."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.hub import cache
from corpusmill.hub.client import hub_client
from corpusmill.hub.revisions import is_commit
from corpusmill.sources.folders import include_filter
from corpusmill.sources.hub.cards import with_card_options
from corpusmill.sources.hub.crawls import asks_for_crawls
from corpusmill.sources.hub.listing import Request, list_files
from corpusmill.sources.hub.remote_files import Downloads, RemoteFile
from corpusmill.sources.options import ReadOptions, SourceFile
from corpusmill.sources.reading import in_reading_order, snapshot_files


def fetch(
    request: Request,
    folder: Path,
    options: ReadOptions,
    *,
    include: Sequence[str] | None = None,
    commit: str | None = None,
) -> dict[str, Any]:
    """Write the dataset's snapshot to `folder`, and return its manifest.

    `commit` is what an earlier run found for the request's revision, which is then not resolved again.
    """
    tally, setting = Tally(), options.setting
    with hub_client() as client:
        pinned = replace(request, revision=commit or request.revision)
        listing = list_files(pinned, client, setting, crawls=asks_for_crawls(include))
        if listing.unread_crawls and not include:
            warn(
                f"{setting}: {request.dataset} also has WARC or WET files, which are not read. "
                'To read them and not its other files, set `include` to ["*.warc.gz"] or the like.'
            )
        names = in_reading_order(sorted(filter(include_filter(include), listing.sizes)), options)
        if not names:
            raise CorpusmillError(
                f"params.yaml: {setting} has no files to read among the {len(listing.sizes)} of its split, "
                f"such as {next(iter(listing.sizes), 'none')}. Check its `split` and `include`."
            )
        options = with_card_options(options, listing.card_options)
        downloads = Downloads(
            client,
            listing,
            names,
            folder=cache.commit_folder(request.dataset, listing.commit),
            setting=setting,
            rows_wanted=partial(_rows_wanted, options, tally),
        )
        files = [
            SourceFile(name, partial(_open, downloads, index), listing.sizes[name])
            for index, name in enumerate(names)
        ]
        about = asdict(request) | {"config": listing.config, "commit": listing.commit, "files": len(names)}
        if listing.is_partial:
            about["partial"] = True
            warn(
                f"{setting}: the Hub converted only the first 5 GB or so of the split {request.split}, so "
                "this source is not all of it, nor a fair sample. For the rest, read the dataset's own files."
            )
        manifest = snapshot_files(files, folder, options, about, tally)
    if not is_commit(request.revision):
        warn(f"{setting}.revision is {request.revision}, which can move. `corpusmill pin` fixes it.")
    return manifest


def _rows_wanted(options: ReadOptions, tally: Tally) -> float:
    """The fewest further rows that could fill the budget."""
    if options.max_documents is None:
        return math.inf
    return options.max_documents + (options.shuffle_buffer or 0) - (tally.read - tally.dropped.total())


def _open(downloads: Downloads, index: int) -> BinaryIO:
    return cast(BinaryIO, RemoteFile(downloads, index))
