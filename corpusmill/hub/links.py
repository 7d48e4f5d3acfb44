"""Where a file's bytes are. The Hub limits requests to /resolve/, so its answer is kept while it holds."""

import threading

from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from corpusmill.hub.client import HubClient, is_on_hub

_ATTEMPTS = 4  # links that the storage may refuse in a row


class FileLink:
    """One file, for many ranged requests from many threads."""

    def __init__(self, client: HubClient, resolve_url: str) -> None:
        self._client, self._resolve_url = client, httpx.URL(resolve_url)
        self._url: httpx.URL | None = None
        self._lock = threading.Lock()

    def get(self, headers: dict[str, str]) -> httpx.Response:
        headers = build_hf_headers(library_name="corpusmill") | headers
        for _ in range(_ATTEMPTS):
            with self._lock:
                if self._url is None:
                    self._url, answer = self._resolve(headers)
                    if answer is not None:
                        return answer
                url = self._url
            response = self._client.get(url, headers=headers)
            if not response.is_client_error or is_on_hub(response.url):
                break
            with self._lock:  # a signed link expires
                if self._url is url:
                    self._url = None
        return response

    def _resolve(self, headers: dict[str, str]) -> tuple[httpx.URL, httpx.Response | None]:
        """The file's address, and the answer too if the Hub gave it without its storage."""
        url = self._resolve_url
        for _ in range(self._client.max_redirects):
            response = self._client.get(url, headers=headers, follow_redirects=False)
            if response.next_request is None:
                return url, response
            url = response.next_request.url
            if not is_on_hub(url):
                break
        return url, None
