"""List and read objects on S3 and Google Cloud Storage, and retry and explain the failures of any store.

Every request for bytes names the version that was listed, so a file that changes is never read half and half.
No message quotes a client's own words, since they can hold a key or a signed address.
"""

import errno
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

from fsspec.asyn import sync

from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.listings import Stamp
from corpusmill.readers.retries import Retries, may_pass

_REQUESTS_AT_ONCE = 8
_CHANGED = (404, 410, 412, 416)  # For a file that was listed, these statuses mean that it is another now.

Result = TypeVar("Result")
Wanted = Callable[[str], bool]  # It tests a path from a folder's top. That of a subfolder ends in a slash.


class Refused(Exception):
    """A server's answer that is not the file."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


class Store(ABC):
    """One kind of place that holds files. Its methods may be called from several threads."""

    CREDENTIALS: str  # Where the user puts them.

    def __init__(self, key: str) -> None:
        self.key = key
        self.retries = Retries(f"Check the URL, the network and {self.CREDENTIALS}, and run again.")

    @abstractmethod
    def files(self, url: str, wanted: Wanted) -> dict[str, Stamp]:
        """Return the wanted files under a folder by their paths, or a file itself under the empty path."""

    @abstractmethod
    def read(self, url: str, stamp: Stamp, start: int, end: int) -> bytes:
        """Return some bytes of a file, if it still has this stamp."""

    def below(self, folder: str, path: str) -> str:
        """Return the URL of a file in a folder."""
        return f"{folder.rstrip('/')}/{path}"

    def release(self, url: str) -> None:  # noqa: B027
        """Let go of what is held for a file that will not be read again."""

    def close(self) -> None:
        """End the downloads that are still under way."""
        self.retries.finished.set()

    def retrying(self, url: str, request: Callable[[], Result], *, is_listed: bool = False) -> Result:
        """Make a request until it succeeds, or fails in a way that a retry would not change."""
        attempts = count(1)
        while True:
            try:
                result, self.retries.is_reached = request(), True
                return result
            except (CorpusmillError, ImportError):
                raise
            except Exception as error:  # Each client has errors of its own, and a cut connection has many.
                if getattr(error, "errno", None) == errno.ENOSPC:
                    raise CorpusmillError(f"{self.key}: the disk has no room for {url}. Free some.") from None
                status, headers = _status(error), error.headers if isinstance(error, Refused) else {}
                problem = f"HTTP {status}" if status else type(error).__name__
            if is_listed and status in _CHANGED:
                raise self.changed(url)
            if status and not may_pass(status):
                raise self._refusal(url, status)
            self.retries.is_reached |= bool(status)
            self.retries.pause(next(attempts), f"{self.key}: {url}", problem, headers)

    def changed(self, url: str) -> CorpusmillError:
        """Return the error for a file that is no longer the one that was listed."""
        return CorpusmillError(
            f"{self.key}: {url} changed while it was being read. Let whatever writes it finish, and run "
            "`corpusmill build --refresh`."
        )

    def _refusal(self, url: str, status: int) -> CorpusmillError:
        if status in (404, 410):
            return CorpusmillError(f"params.yaml: {self.key}: there is nothing at {url}. Check its `url`.")
        return CorpusmillError(
            f"{self.key}: access to {url} was refused (HTTP {status}). Check the URL and {self.CREDENTIALS}."
        )


class _Bucket(Store):
    """A store of objects, whose listing gives each one's size and version."""

    VERSION: str  # The key of the version in fsspec's description of an object.
    client: Any

    def files(self, url: str, wanted: Wanted) -> dict[str, Stamp]:
        top = url.partition("://")[2].rstrip("/")
        stamps = {
            name[len(top) + 1 :]: Stamp(about["size"], str(about[self.VERSION]).strip('"'))
            for name, about in self.retrying(url, lambda: self._find(top)).items()
            if about["type"] == "file" and not name.endswith("/")  # A console marks a folder by such a name.
        }
        if list(stamps) == [""] and not url.endswith("/"):
            return stamps
        return {path: stamp for path, stamp in stamps.items() if path and wanted(path)}

    def read(self, url: str, stamp: Stamp, start: int, end: int) -> bytes:
        path, span = url.partition("://")[2], f"bytes={start}-{end - 1}"
        content = self.retrying(url, lambda: self._get(path, stamp.version, span), is_listed=True)
        if len(content) != end - start:
            raise CorpusmillError(
                f"{self.key}: the store sent other bytes of {url} than were asked for. If the object has a "
                "Content-Encoding, store it without one."
            )
        return content

    def _find(self, top: str) -> dict[str, Any]:
        return dict(self.client.find(top, detail=True))

    @abstractmethod
    def _get(self, path: str, version: str, span: str) -> bytes: ...


class S3(_Bucket):
    """S3, or a store that speaks its protocol."""

    CREDENTIALS = "your AWS credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)"
    VERSION = "ETag"

    def __init__(self, key: str) -> None:
        from s3fs import S3FileSystem

        super().__init__(key)
        self.client = S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def _find(self, top: str) -> dict[str, Any]:
        from botocore.exceptions import NoCredentialsError

        try:
            return super()._find(top)
        except NoCredentialsError:  # A public bucket needs none.
            self.client = type(self.client)(anon=True, use_listings_cache=False, skip_instance_cache=True)
            return super()._find(top)

    def _get(self, path: str, version: str, span: str) -> bytes:
        bucket, _, key = path.partition("/")
        asked = {"Bucket": bucket, "Key": key, "Range": span, "IfMatch": f'"{version}"', **self.client.req_kw}
        body = self.client.call_s3("get_object", **asked)["Body"]
        try:
            return bytes(sync(self.client.loop, body.read))
        finally:
            self.client.loop.call_soon_threadsafe(body.close)


class GCS(_Bucket):
    """Google Cloud Storage. An object's version is its generation, as labels change its ETag."""

    CREDENTIALS = "your Google credentials (`gcloud auth application-default login`)"
    VERSION = "generation"

    @cached_property
    def client(self) -> Any:  # Making it signs in, which may fail as a request does.
        # The package's default class also asks about each bucket by gRPC, which reading does not need.
        from gcsfs.core import GCSFileSystem

        os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It would print the server's words.
        return GCSFileSystem(use_listings_cache=False, skip_instance_cache=True)

    def _get(self, path: str, version: str, span: str) -> bytes:
        url = f"{self.client.url(path)}&generation={version}"
        return bytes(self.client.call("GET", url, headers={"Range": span})[1])


def at_once(request: Callable[[str], Result], places: Collection[str]) -> dict[str, Result]:
    """Make a request for each place, several at a time. A failure ends them without waiting."""
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return dict(zip(places, pool.map(request, places), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _status(error: Exception) -> int | None:
    """Return the HTTP status behind the error of any client, if a server gave one."""
    if isinstance(answer := getattr(error.__cause__ or error, "response", None), dict):  # as botocore has it
        code = answer.get("Error", {}).get("Code")
        status = 408 if code == "RequestTimeout" else answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif isinstance(error, FileNotFoundError):
        status = 404
    elif isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        status = 403
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 300 else None
