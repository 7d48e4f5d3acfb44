"""One HTTP client under every call to the Hub, so that every route is retried alike.

The Hub's libraries retry some routes and not others, and they swallow some failures while listing files.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from huggingface_hub import constants, get_session, set_client_factory
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from corpusmill.core.errors import CorpusmillError, warn

FIRST_WAIT = 0.5  # seconds; it doubles after each failure
_LONGEST_BACKOFF = 60
_LONGEST_WAIT = 900  # a Hub that asks for more gets an error, not a silent hang
_ATTEMPTS = 10
_ATTEMPTS_UNREACHED = 3  # while the Hub has never answered, the likely cause is no network
_TIMEOUT = 60
_MOST_BYTES_HELD = 64 << 20  # a larger body, such as a model's weights, streams, and its reader resumes it
_TRANSIENT = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError, httpx.DecodingError)


class HubClient(httpx.Client):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.failure: CorpusmillError | None = None  # stays set even if a library catches it
        self.finished = threading.Event()
        self.reached = False

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if not is_on_hub(request.url):
            request.headers.pop("Authorization", None)
        attempt = 0
        while True:
            attempt += 1
            try:
                response = self._send_once(request, options)
            except _TRANSIENT as error:
                self.reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                problem, asked = str(error) or type(error).__name__, None
            else:
                self.reached = True
                if response.status_code not in (408, 429) and response.status_code < 500:
                    return response
                problem, asked = f"HTTP {response.status_code}", _asked_wait(response.headers)
            wait = min(FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_BACKOFF) if asked is None else asked
            if wait > _LONGEST_WAIT:
                raise self._give_up(f"asks for a pause of {wait:.0f} s ({problem}). Run again after that.")
            if attempt >= (_ATTEMPTS if self.reached else _ATTEMPTS_UNREACHED):
                raise self._give_up(
                    f"can't be reached ({problem}, {attempt} tries). Check the network and HF_ENDPOINT, "
                    "then run again: what was downloaded is kept."
                )
            if wait >= 4 and not self.finished.is_set():
                warn(f"The Hub did not answer ({problem}). Trying again in {wait:.0f} s.")
            if self.finished.wait(wait):
                raise self._give_up("is no longer needed.")

    def _send_once(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        response = super().send(request, **options)
        length = response.headers.get("Content-Length", "")
        if not (length.isdecimal() and int(length) > _MOST_BYTES_HELD):
            with closing(response):
                response.read()  # here, so that a cut connection is retried
        if following := response.links.get("next"):
            # A mirror often names huggingface.co for the next page. Only the query differs between pages.
            url = request.url.copy_with(query=httpx.URL(following["url"]).query)
            response.headers["Link"] = f'<{url}>; rel="next"'
        return response

    def _give_up(self, what: str) -> CorpusmillError:
        self.failure = CorpusmillError(f"The Hub at {httpx.URL(constants.ENDPOINT).host} {what}")
        return self.failure


def is_on_hub(url: httpx.URL) -> bool:
    """Whether the address is HF_ENDPOINT's, the only one that may see the token."""
    hub = httpx.URL(constants.ENDPOINT)
    return (url.scheme, url.host, url.port) == (hub.scheme, hub.host, hub.port)


def _asked_wait(headers: httpx.Headers) -> float | None:
    """Seconds to wait, from Retry-After (seconds or a date) or the Hub's own RateLimit header."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds + 1 if limit and limit.remaining == 0 else None


@contextmanager
def hub_client() -> Iterator[HubClient]:
    """Make a `HubClient` the session of `huggingface_hub`, and so of `datasets`."""
    try:
        options: dict[str, Any] = {
            "event_hooks": get_session().event_hooks,
            "follow_redirects": True,
            "timeout": _TIMEOUT,
        }
        client = HubClient(**options)
    except (ValueError, httpx.InvalidURL):  # its words would quote the proxy's password
        raise CorpusmillError(
            "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names a proxy that can't be used. "
            "Give an address that starts with http://, https://, socks5:// or socks5h://, or unset it."
        ) from None
    set_client_factory(lambda: client)
    try:
        yield client
    finally:
        client.finished.set()
        set_client_factory(lambda: httpx.Client(**options))
