"""List and read files on a web server, whether or not it serves ranges.

Requests go through the session of fsspec's HTTP file system, whose own reads show neither status nor ETag.
All are GETs of the user's URL: a signed link that it redirects to may refuse HEAD, and may expire.
"""

import hashlib
import html
import io
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.urls import holds_secret, without_flag
from corpusmill.readers.listings import Stamp
from corpusmill.readers.stores import Refused, Store, Wanted, at_once

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_CHUNK_BYTES = 1 << 20
_MAX_DEPTH = 20
_MAX_PAGE_BYTES = 64 << 20
_HASHED = "sha256:"  # The version of a file whose server states no size, or neither ETag nor date.
_LINK = re.compile(r"""<a\s(?:[^<>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)


class _Whole:
    """A file that comes only from its start. What has arrived waits on disk, so that a reader can seek."""

    def __init__(self) -> None:
        self.file, self.lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self.chunks: Iterator[bytes] | None = None

    def close(self) -> None:
        self.file.close()
        self.chunks = None  # That closes the connection, once no thread is reading from it.


class Web(Store):
    """A server of HTTP or HTTPS. A folder is a page of links."""

    CREDENTIALS = "your login for the host in ~/.netrc, if it needs one"

    def __init__(self, key: str) -> None:
        super().__init__(key)
        # `trust_env` follows ~/.netrc and proxies. Ranges count a file's bytes as they are stored.
        options = {"trust_env": True, "auto_decompress": False, "timeout": _TIMEOUT}
        self._client = HTTPFileSystem(client_kwargs=options, skip_instance_cache=True)
        self._session = sync(self._client.loop, self._client.set_session)
        self._wholes: dict[str, _Whole] = {}
        self._lock = threading.Lock()

    def files(self, url: str, wanted: Wanted) -> dict[str, Stamp]:
        if not url.endswith("/") and (stamp := self._stamp(url)):
            return {"": stamp}
        return dict(self._walk(url, "", wanted))

    def below(self, folder: str, path: str) -> str:
        return super().below(folder, quote(path, safe="/=,+@", errors="surrogateescape"))

    def read(self, url: str, stamp: Stamp, start: int, end: int) -> bytes:
        content, has_ranges = b"", not stamp.version.startswith(_HASHED)
        while has_ranges and url not in self._wholes:
            part = partial(self._range, url, stamp, start + len(content), end)
            more = self.retrying(url, part, is_listed=True)
            content, has_ranges = content + more, bool(more)
            if len(content) == end - start:
                return content
        with self._lock:
            whole = self._wholes[url] = self._wholes.get(url) or _Whole()
        request = partial(self._from_whole, whole, url, stamp, start, end)
        with whole.lock:
            return self.retrying(url, request, is_listed=True)

    def release(self, url: str) -> None:
        if whole := self._wholes.get(url):
            whole.close()

    def close(self) -> None:
        super().close()
        for url in list(self._wholes):
            self.release(url)
        sync(self._client.loop, self._session.close)

    @contextmanager
    def _get(self, url: str, span: str | None = None) -> Iterator[Any]:
        """Give the answer to a request before its body has come."""
        headers = self._client.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={span}"} if span else {}

        async def request() -> Any:
            return await self._session.get(url, headers=headers)

        response = sync(self._client.loop, request)
        try:
            if response.status not in (200, 206):
                raise Refused(response.status, response.headers)
            yield response
        finally:
            self._client.loop.call_soon_threadsafe(response.release)

    def _body(self, response: Any) -> Iterator[bytes]:
        return iter(partial(sync, self._client.loop, response.content.read, _CHUNK_BYTES), b"")

    def _stamp(self, url: str) -> Stamp | None:
        """Return a file's stamp, or None if the server leads on to a folder of that name."""

        def request(span: str | None = "0-0") -> Stamp | None:
            try:
                with self._get(url, span) as response:
                    name = unquote(url.rpartition("/")[2])
                    if response.history and response.url.path.endswith(f"/{name}/"):
                        return None
                    if stamp := _stated(response):
                        return stamp
                    if not span or response.status == 200:
                        digest, size = hashlib.sha256(), 0
                        for chunk in self._body(response):
                            digest.update(chunk)
                            size += len(chunk)
                        return Stamp(size, _HASHED + digest.hexdigest())
            except Refused as refusal:
                if not span or refusal.status != 416:  # An empty file has no first byte.
                    raise
            return request(None)

        return self.retrying(url, request)

    def _walk(self, top: str, folder: str, wanted: Wanted) -> Iterator[tuple[str, Stamp]]:
        """Yield the files that a folder's page links to, and those of its subfolders."""
        url = self.below(top, folder)
        if folder.count("/") > _MAX_DEPTH:
            raise CorpusmillError(f"{self.key}: {url} is over {_MAX_DEPTH} folders deep. List the files.")
        paths = [folder + name for name in self.retrying(url, partial(self._links, url))]
        files = [path for path in paths if not path.endswith("/") and wanted(path)]
        stamps = at_once(lambda path: self._stamp(self.below(top, path)), files)
        for path in paths:
            if stamp := stamps.get(path):
                yield path, stamp
            elif (path.endswith("/") or path in stamps) and wanted(inner := path.rstrip("/") + "/"):
                yield from self._walk(top, inner, wanted)

    def _links(self, url: str) -> list[str]:
        """Return the names that a page links to directly below itself."""
        page = bytearray()
        with self._get(url) as response:
            for chunk in self._body(response):
                if len(page := page + chunk) > _MAX_PAGE_BYTES:
                    raise CorpusmillError(f"{self.key}: {url} is too large a page. List the files.")
            base = str(response.url.with_query(None)).rstrip("/") + "/"
        targets = ("".join(found) for found in _LINK.findall(page.decode(errors="replace")))
        links = (without_flag(urldefrag(urljoin(base, html.unescape(each))).url) for each in targets)
        top = unquote(base, errors="surrogateescape")
        paths = (unquote(link, errors="surrogateescape") for link in links if not holds_secret(link))
        names = {path.removeprefix(top) for path in paths if path.startswith(top)}
        return sorted(name for name in names if re.fullmatch(r"[^/]+/?", name))

    def _range(self, url: str, stamp: Stamp, start: int, end: int) -> bytes:
        """Return as much of a range as arrives, or nothing if the server does not serve it."""
        content = bytearray()
        with self._get(url, f"{start}-{end - 1}") as response:
            has_range = response.headers.get("Content-Range", "").startswith(f"bytes {start}-")
            is_asked_for = has_range if response.status == 206 else (start, end) == (0, stamp.size)
            if not is_asked_for or not (stated := _stated(response)):
                return b""
            if stated != stamp:
                raise self.changed(url)
            with suppress(aiohttp.ClientError, TimeoutError):  # The next request goes on from here.
                for chunk in self._body(response):
                    content += chunk
        if not content:
            raise ConnectionError
        return bytes(content[: end - start])

    def _from_whole(self, whole: _Whole, url: str, stamp: Stamp, start: int, end: int) -> bytes:
        """Download a file as far as `end`, or all of it if only its hash can tell that it is the same."""
        if whole.file.closed:
            raise CorpusmillError(f"{url} is no longer needed.")
        chunks, whole.chunks = whole.chunks, None  # If reading fails, the next try starts over.
        if chunks is None:
            whole.file.truncate(0)
            chunks = self._checked_body(url, stamp)
        needed = inf if stamp.version.startswith(_HASHED) else end
        while whole.file.seek(0, io.SEEK_END) < needed and (chunk := next(chunks, b"")):
            whole.file.write(chunk)
        whole.chunks = chunks
        whole.file.seek(start)
        return whole.file.read(end - start)

    def _checked_body(self, url: str, stamp: Stamp) -> Iterator[bytes]:
        """Yield a file's bytes. It ends only if they were all the listed file's."""
        is_hashed, digest, size = stamp.version.startswith(_HASHED), hashlib.sha256(), 0
        with self._get(url) as response:
            if not is_hashed and _stated(response) != stamp:
                raise self.changed(url)
            for chunk in self._body(response):
                digest.update(chunk if is_hashed else b"")
                if (size := size + len(chunk)) > stamp.size:
                    raise self.changed(url)
                # The headers came long ago, and the file may have been overwritten in place since.
                if size == stamp.size and not is_hashed and self._stamp(url) != stamp:
                    raise self.changed(url)
                yield chunk
        if is_hashed and _HASHED + digest.hexdigest() != stamp.version:
            raise self.changed(url)
        if size < stamp.size:
            raise ConnectionError


def _stated(response: Any) -> Stamp | None:
    """Return the stamp in an answer's headers, if they have both a size and a version."""
    headers = response.headers
    size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "").rpartition("/")[2]
    version = headers.get("ETag", "").removeprefix("W/").strip('"') or headers.get("Last-Modified")
    return Stamp(int(size), version) if size.isdecimal() and version else None
