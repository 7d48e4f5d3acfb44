"""One HTTP client under every call to the Hub, so that every route is retried alike.

The Hub's libraries retry some routes and not others, and they swallow some failures while listing files.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from huggingface_hub import constants, errors, get_session, get_token, set_client_factory
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from corpusmill.core.errors import CorpusmillError, warn

FIRST_WAIT = 0.5  # seconds; it doubles after each failure
_LONGEST_BACKOFF = 60
_LONGEST_WAIT = 900  # a Hub that asks for more gets an error, not a silent hang
_ATTEMPTS = 10
_ATTEMPTS_UNREACHED = 3  # while the Hub has never answered, the likely cause is no network
_TIMEOUT = 60
_LOGIN = "set HF_TOKEN or run `hf auth login`"
_TRANSIENT = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError, httpx.DecodingError)


class HubClient(httpx.Client):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.failure: CorpusmillError | None = None  # stays set even if a library catches it
        self.finished = threading.Event()
        self.reached = False

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        # Reading the body here lets a cut connection be retried. No request is for more than a few MB.
        options["stream"] = False
        attempt = 0
        while True:
            attempt += 1
            try:
                response = super().send(request, **options)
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

    def _give_up(self, what: str) -> CorpusmillError:
        self.failure = CorpusmillError(f"The Hub at {httpx.URL(constants.ENDPOINT).host} {what}")
        return self.failure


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
    options: dict[str, Any] = {
        "event_hooks": get_session().event_hooks,
        "follow_redirects": True,
        "timeout": _TIMEOUT,
    }
    client = HubClient(**options)
    set_client_factory(lambda: client)
    try:
        yield client
    finally:
        client.finished.set()
        set_client_factory(lambda: httpx.Client(**options))


@contextmanager
def explained(setting: str, repo: str, revision: str) -> Iterator[None]:
    """Turn the libraries' errors about one repository into the user's terms."""
    try:
        yield
    except (
        httpx.HTTPError,
        httpx.InvalidURL,
        errors.OfflineModeIsEnabled,
        errors.HFValidationError,
    ) as error:
        raise CorpusmillError(f"params.yaml: {_explain(error, setting, repo, revision)}") from None
    except UnicodeEncodeError:
        raise CorpusmillError("HF_TOKEN has characters that no token has. Copy it again.") from None


def explain_gate(setting: str, repo: str) -> str:
    return f"{setting} names {repo}, which is gated. Accept its terms on its Hub page, then {_LOGIN}."


def _explain(error: Exception, setting: str, repo: str, revision: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return explain_gate(setting, repo)
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{setting}.revision is {revision}, but {repo} has no such branch, tag or commit. Fix it."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{setting} names {repo}, which is not on the Hub. Check the name. If it is private, {_LOGIN}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{setting} needs the Hub for {repo}, but HF_HUB_OFFLINE is set. Unset it."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403):
            fix = "Check that your token is valid and may read it" if get_token() else f"To sign in, {_LOGIN}"
            return f"{setting}: the Hub refused access to {repo} (HTTP {status}). {fix}."
        return f"{setting}: the Hub answered HTTP {status} for {repo}. Check its page, and run again."
    # The error's own words are left out, since they can quote the token or a signed address.
    return f"{setting}: the request failed ({type(error).__name__}). Check HF_ENDPOINT and HF_TOKEN."
