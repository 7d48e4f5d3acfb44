"""Drop documents whose `url` is at a blocked domain, or at any of its subdomains."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from xxhash import xxh3_64_intdigest

from corpusmill.core.documents import column_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import require
from corpusmill.core.ngrams import Hashes
from corpusmill.curate.rule import QUOTED_CHARS, Batch, Failure, Findings, Note, Rule, found

# Browsers take a backslash for a slash. A host name has at most 253 characters.
_HOST = re.compile(r"\s*(?:(?:[a-z][a-z0-9+.-]*:)?[/\\]{2})?(?:[^/\\?#]*@)?([^/\\?#:\s]{0,999})", re.I)
# `example.com`, also as hosts files and ad blockers list it.
_ENTRY = re.compile(
    r"(?:(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+|\|\||https?://)?(?:\*?\.)?([^\x00-\x2c/:-@\[-^`{-\xa0]+)[/^]?",
    re.I,
)


def url_blocking(domains: Sequence[str] | str, setting: str) -> Rule:
    """`domains` is a list, or the path of a file with one a line."""
    names = _read_domains(Path(domains)) if isinstance(domains, str) else map(blocked_domain, domains)
    # Public lists have millions of names, and their hashes take a tenth of the memory.
    blocked = np.sort(_hashes(names))
    if not len(blocked):
        raise CorpusmillError(f"params.yaml: {setting} is {domains}, which lists no domain. Add one a line.")
    return partial(_blocked_urls, blocked)


def blocked_domain(entry: str) -> str:
    if not (match := _ENTRY.fullmatch(entry.strip())):
        raise ValueError(
            f"{entry[:QUOTED_CHARS]!r} is not a domain. Give one such as example.com, with no path."
        )
    return _canonical(match[1])


def _read_domains(path: Path) -> Iterator[str]:
    number = 0
    try:
        with require(path).open(encoding="utf-8-sig") as file:
            for line in file:
                number += 1
                if (entry := line.partition("#")[0].strip()) and not entry.startswith("!"):
                    yield blocked_domain(entry)
    except UnicodeDecodeError:
        raise CorpusmillError(
            f"{path.as_posix()} is not UTF-8 text. Unpack it if it is compressed, and save it as UTF-8."
        ) from None
    except ValueError as error:
        raise CorpusmillError(f"{path.as_posix()}, line {number}: {error}") from None


def _blocked_urls(blocked: Hashes, batch: Batch) -> Findings:
    hosts = [_host(url) for url in column_values(batch.table, "url")]
    domains = [(place, domain) for place, host in enumerate(hosts) for domain in _domains_of(host)]
    hashes = _hashes(domain for _, domain in domains)
    hits = np.flatnonzero(blocked.take(np.searchsorted(blocked, hashes), mode="clip") == hashes)
    matched = dict(domains[hit] for hit in hits)
    yield Failure("blocked_url", np.isin(np.arange(len(batch)), list(matched)), found(matched.__getitem__))
    yield Note("documents_without_url", np.array([not host for host in hosts]))


def _host(url: object) -> str:
    match = _HOST.match(url) if isinstance(url, str) else None
    return _canonical(unquote(match[1])) if match else ""


def _canonical(host: str) -> str:
    """`Bücher.Example.` -> `xn--bcher-kva.example`"""
    host = host.lower().rstrip(".")
    try:
        return host if host.isascii() else host.encode("idna").decode()
    except UnicodeError:
        return host


def _domains_of(host: str) -> Iterator[str]:
    """`a.example.com`, `example.com`, `com`"""
    while host:
        yield host
        host = host.partition(".")[2]


def _hashes(names: Iterable[str]) -> Hashes:
    return np.fromiter((xxh3_64_intdigest(name.encode()) for name in names), np.uint64)
