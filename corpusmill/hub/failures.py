"""The Hub libraries' errors, in the user's terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors, get_token
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from corpusmill.core.errors import CorpusmillError
from corpusmill.hub.client import is_on_hub

_LOGIN = "set HF_TOKEN or run `hf auth login`"
_LONGEST_QUOTE = 300


@contextmanager
def explained(setting: str, repo: str, revision: str) -> Iterator[None]:
    """Explain what goes wrong with one repository. `setting` is the dotted key that names it."""
    try:
        yield
    except (
        httpx.HTTPError,
        httpx.InvalidURL,
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
        errors.HFValidationError,
    ) as error:
        raise CorpusmillError(f"params.yaml: {_explain(error, setting, repo, revision)}") from None
    except UnicodeEncodeError:
        raise CorpusmillError("HF_TOKEN has characters that no token has. Copy it again.") from None


def explain_gate(setting: str, repo: str) -> str:
    return f"{setting} names {repo}, which is gated. Accept its terms on its Hub page, then {_LOGIN}."


def _explain(error: BaseException, setting: str, repo: str, revision: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # why the library turned to its cache
    if isinstance(error, errors.GatedRepoError):
        return explain_gate(setting, repo)
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{setting}.revision is {revision}, but {repo} has no such branch, tag or commit. Fix it."
    if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        return f"{setting} needs the Hub for {repo}, but HF_HUB_OFFLINE is set. Unset it."
    if isinstance(error, errors.HfHubHTTPError) and not is_on_hub(error.response.url):
        return (
            f"{setting}: the Hub's storage at {error.response.url.host} refused a fresh link to a file of "
            f"{repo} (HTTP {error.response.status_code}). Check that no proxy blocks it, and run again."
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
    """The status, with the Hub's own words if it gave any."""
    words = " ".join((error.server_message or "").split())
    if token := get_token():
        words = words.replace(token, "HF_TOKEN")
    return f"HTTP {error.response.status_code}" + (f": {words[:_LONGEST_QUOTE]}" if words else "")
