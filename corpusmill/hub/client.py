"""Call the Hub through one HTTP client, and explain its failures in the user's terms.

The Hub's libraries retry some routes and not others, and they swallow some failures while they list files.
With our client under them, every route is retried alike.
"""

import io
import json
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

import huggingface_hub
from huggingface_hub import HfApi, constants, errors, get_session, get_token
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from corpusmill.core.errors import CorpusmillError, needs_extras
from corpusmill.readers.retries import Retries, may_pass

try:  # the client must be of the HTTP library that huggingface_hub uses, which its later releases export
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
except ImportError:
    import httpx  # type: ignore[no-redef, unused-ignore]

_TIMEOUT = 60
_MOST_BYTES_HELD = 64 << 20  # a larger body, such as a model's weights, streams, and its reader resumes it
_TRANSIENT = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError, httpx.DecodingError)
_LINK_ATTEMPTS = 4  # links that the storage may refuse in a row
_LOGIN = "set HF_TOKEN or run `hf auth login`"
_LONGEST_QUOTE = 300


class HubClient(httpx.Client):
    """An HTTP client that waits out passing faults, and shows the token to the Hub alone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.failure: CorpusmillError | None = None  # stays set even if a library catches it
        self.retries = Retries("Check the network and HF_ENDPOINT, and run again. What has come is kept.")

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Send a request until it gets an answer that a retry would not change."""
        if not _is_on_hub(request.url):
            request.headers.pop("Authorization", None)
        attempts, hub = count(1), f"The Hub at {httpx.URL(constants.ENDPOINT).host}"
        while True:
            try:
                response = self._send_once(request, options)
            except _TRANSIENT as error:
                self.retries.is_reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                problem, headers = str(error) or type(error).__name__, httpx.Headers()
            else:
                self.retries.is_reached = True
                if not may_pass(response.status_code):
                    return response
                problem, headers = f"HTTP {response.status_code}", response.headers
            try:
                self.retries.pause(next(attempts), hub, problem, headers)
            except CorpusmillError as failure:
                self.failure = failure
                raise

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


@contextmanager
def hub_client() -> Iterator[HubClient]:
    """Make a `HubClient` the session of `huggingface_hub`, and so of `datasets`."""
    uses_requests = not hasattr(huggingface_hub, "set_client_factory")  # as it does before 1.0
    options: dict[str, Any] = {"follow_redirects": True, "timeout": _TIMEOUT}
    try:
        options["event_hooks"] = (
            {"request": [_refuse_offline]} if uses_requests else get_session().event_hooks
        )
        client = HubClient(**options)
    except ImportError:  # httpx has found a SOCKS proxy, and no socksio
        raise CorpusmillError(needs_extras("A SOCKS proxy", ["hub"])) from None
    except (ValueError, httpx.InvalidURL):  # its words would quote the proxy's password
        raise CorpusmillError(
            "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names a proxy that can't be used. "
            "Give an address that starts with http://, https://, socks5:// or socks5h://, or unset it."
        ) from None
    library: Any = huggingface_hub
    if uses_requests:
        library.configure_http_backend(lambda: _requests_session(client))
    else:
        library.set_client_factory(lambda: client)
    # Xet would download large files by an HTTP stack of its own. The library reads its switch, the variable
    # HF_HUB_DISABLE_XET, into this constant when it is imported.
    was_disabled, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        yield client
    finally:
        constants.HF_HUB_DISABLE_XET = was_disabled
        client.retries.finished.set()
        if uses_requests:
            library.configure_http_backend()
        else:
            library.set_client_factory(lambda: httpx.Client(**options))


@contextmanager
def explained(setting: str, repo: str, revision: str) -> Iterator[None]:
    """Explain what goes wrong with one repository. `setting` is the dotted key that names it."""
    try:
        yield
    except (
        httpx.HTTPError,
        errors.HfHubHTTPError,
        httpx.InvalidURL,
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
        errors.HFValidationError,
    ) as error:
        where = "" if setting.startswith("--") else "params.yaml: "
        raise CorpusmillError(where + _explain(error, setting, repo, revision)) from None
    except UnicodeEncodeError:
        raise CorpusmillError("HF_TOKEN has characters that no token has. Copy it again.") from None


def explain_gate(setting: str, repo: str) -> str:
    """Say how to get into a gated repository."""
    return f"{setting} names {repo}, which is gated. Accept its terms on its Hub page, then {_LOGIN}."


class FileLink:
    """The address of one file, for many ranged requests from many threads.

    The Hub limits requests to /resolve/, so the address that it gives is kept until the storage refuses it.
    """

    def __init__(self, client: HubClient, resolve_url: str) -> None:
        self._client, self._resolve_url = client, httpx.URL(resolve_url)
        self._url: httpx.URL | None = None
        self._lock = threading.Lock()

    def get(self, headers: dict[str, str]) -> httpx.Response:
        """Request the file with these headers, and renew its address if that has expired."""
        own = build_hf_headers(library_name="corpusmill")
        for _ in range(_LINK_ATTEMPTS):
            with self._lock:
                url = self._url = self._url or self._resolve(own)
            response = self._client.get(url, headers=own | headers)
            if not response.is_client_error or _is_on_hub(response.url):
                break
            with self._lock:  # a signed link expires
                if self._url is url:
                    self._url = None
        return response

    def _resolve(self, headers: dict[str, str]) -> httpx.URL:
        """Return the file's address in the storage, or on the Hub if that does not redirect.

        This request must have no Range, since the storage would then serve only that range by the link.
        """
        url = self._resolve_url
        for _ in range(self._client.max_redirects):
            response = self._client.head(url, headers=headers, follow_redirects=False)
            if response.next_request is None:
                break
            url = response.next_request.url
            if not _is_on_hub(url):
                break
        return url


def is_commit(revision: str) -> bool:
    """Return whether a revision is a whole commit, and so can't move."""
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


def resolve_revision(repo: str, revision: str, *, repo_type: str, setting: str) -> tuple[str, str]:
    """Return the repository's present name, and the commit that `revision` stands for now."""
    with explained(setting, repo, revision):
        try:
            api = HfApi(endpoint=constants.ENDPOINT)
            ask = api.dataset_info if repo_type == "dataset" else api.model_info
            info = ask(repo, revision=revision, expand=["sha"], timeout=_TIMEOUT)
        except (json.JSONDecodeError, KeyError, TypeError):
            info = None
    if info is None or not is_commit(info.sha or ""):
        raise CorpusmillError(
            f"{setting}: the answer about {repo} is not the Hub's. Check HF_ENDPOINT and any proxy."
        )
    return info.id, str(info.sha)


def _is_on_hub(address: httpx.URL | str) -> bool:
    """Return whether the address is HF_ENDPOINT's, the only one that may see the token."""
    url, hub = httpx.URL(address), httpx.URL(constants.ENDPOINT)
    return (url.scheme, url.host, url.port) == (hub.scheme, hub.host, hub.port)


def _explain(error: BaseException, setting: str, repo: str, revision: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # why the library turned to its cache
    if isinstance(error, errors.GatedRepoError):
        return explain_gate(setting, repo)
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{setting}.revision is {revision}, but {repo} has no such branch, tag or commit. Fix it."
    if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        return f"{setting} needs the Hub for {repo}, but HF_HUB_OFFLINE is set. Unset it."
    if isinstance(error, errors.HfHubHTTPError) and not _is_on_hub(error.response.url):
        return (
            f"{setting}: the Hub's storage at {httpx.URL(error.response.url).host} refused a fresh link "
            f"to a file of {repo} (HTTP {error.response.status_code}). "
            "Check that no proxy blocks it, and run again."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{setting} names {repo}, which is not on the Hub. Check the name. If it is private, {_LOGIN}."
    if isinstance(error, errors.HfHubHTTPError):
        answer = _answer(error)
        if error.response.status_code in (401, 403):
            fix = "Check that your token is valid and may read it" if get_token() else f"To sign in, {_LOGIN}"
            return f"{setting}: the Hub refused access to {repo} ({answer}). {fix}."
        return f"{setting}: the Hub refused a request for {repo} ({answer}). Check its page, and run again."
    # The error's own words are left out, since they can quote the token or a signed address.
    return (
        f"{setting}: the request failed ({type(error).__name__}). Check HF_ENDPOINT, HF_TOKEN and any proxy."
    )


def _answer(error: errors.HfHubHTTPError) -> str:
    """Return the status, with the Hub's own words if it gave any."""
    words = " ".join((error.server_message or "").split())
    if token := get_token():
        words = words.replace(token, "HF_TOKEN")
    return f"HTTP {error.response.status_code}" + (f": {words[:_LONGEST_QUOTE]}" if words else "")


def _requests_session(client: HubClient) -> Any:
    """Return a `requests` session that sends through `client`, for huggingface_hub before 1.0."""
    import requests  # type: ignore[import-untyped, unused-ignore]

    class Adapter(requests.adapters.HTTPAdapter):  # type: ignore[misc, unused-ignore]
        def send(self, request: Any, *_: Any, **__: Any) -> Any:
            # The session follows redirects itself. The body is held whole, so that a cut one is retried.
            answer = client.request(
                request.method,
                request.url,
                headers=request.headers,
                content=request.body,
                follow_redirects=False,
            )
            response = requests.Response()
            response.status_code, response.reason = answer.status_code, answer.reason_phrase
            response.url, response.request, response.raw = request.url, request, io.BytesIO(answer.content)
            response.headers.update(answer.headers)
            return response

    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, Adapter())
    return session


def _refuse_offline(_: httpx.Request) -> None:
    if constants.HF_HUB_OFFLINE:
        raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set.")
