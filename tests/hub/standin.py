"""A loopback server that answers as the Hugging Face Hub does, for the routes that reading uses.

It pages its listings, redirects data files to signed links on a second origin as the Hub does to its
CDN, knows private, gated and renamed repositories, and fails on demand. As users of the Hub's Xet storage
report, a link that was resolved with a Range serves that range alone.
"""

import hashlib
import json
import math
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

TOKEN = "hf_" + "s" * 34
PAGE_ENTRIES = 3
STORAGE = r"^GET /storage/"

_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_RESOLVE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)  # commit -> {path: bytes}
    refs: dict = field(default_factory=dict)
    access: str = "public"  # or private, gated


@dataclass
class Fault:
    kind: object  # an HTTP status, "cut" (half a body), "drop" (no answer) or "stall" (until the test ends)
    route: str = ""  # a pattern for "METHOD /path"
    times: float = 1
    after: int = 0  # matching requests that pass first
    headers: dict = field(default_factory=dict)


@dataclass
class Exchange:
    route: str
    authorization: str | None
    arrived: float
    host: str
    span: range = range(0)  # the bytes of a data file that were sent whole


class Refusal(Exception):
    def __init__(self, status, code):
        self.answer = status, {"X-Error-Code": code}, {"error": code}


class StandInHub:
    def __init__(self):
        self.repos, self.renamed, self.blobs = {}, {}, {}
        self.faults, self.log = [], []
        self.fail_each_request_once = None  # a kind of fault
        self.before_storage = lambda: None
        self.link_uses = math.inf  # requests that a signed link is good for
        self._signed = []  # for each link, its uses so far
        self._bound = []  # for each link, the Range of the request that resolved it
        self._failed, self._lock, self.closing = set(), threading.Lock(), threading.Event()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        self.pages_url = self.url  # the origin that a listing names for its next page

    def __enter__(self):
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def environment(self, home):
        """Variables that keep a process's Hugging Face clients on this server and in `home`."""
        folders = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "HF_ASSETS_CACHE": home / "assets"}
        # A request for any other host comes here too, and is refused, since this server is no proxy.
        proxies = dict.fromkeys(["HTTPS_PROXY", "https_proxy"], self.url) | {"NO_PROXY": "127.0.0.1"}
        access = {"HF_ENDPOINT": self.url, "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
        return access | proxies | {name: str(folder) for name, folder in folders.items()}

    def publish(self, name, files, *, ref="main", access="public", commit=None):
        """Add a commit with these files, move `ref` to it, and return its id."""
        ids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        self.blobs |= {ids[path]: content for path, content in files.items()}
        commit = commit or hashlib.sha1(json.dumps([name, ids]).encode()).hexdigest()
        repo = self.repos.setdefault(name, Repo(access=access))
        repo.commits[commit], repo.refs[ref] = ids, commit
        return commit

    def served(self, content):
        """The ranges of this file that were sent."""
        blob = hashlib.sha1(content).hexdigest()
        return [entry.span for entry in self.log if entry.span and blob in entry.route]

    def fault_for(self, route, identity):
        with self._lock:
            if self.fail_each_request_once and identity not in self._failed:
                self._failed.add(identity)
                return Fault(self.fail_each_request_once)
            for fault in self.faults:
                if fault.times and re.search(fault.route, route):
                    fault.after -= 1
                    if fault.after < 0:
                        fault.times -= 1
                        return fault
        return None

    def answer(self, url, headers, form):
        """The status, headers and body for one request."""
        if url.path.startswith("/storage/"):
            self.before_storage()
            link = int(dict(parse_qsl(url.query))["signature"])
            with self._lock:
                self._signed[link] += 1
                if self._signed[link] > self.link_uses:
                    return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
            if self._bound[link] not in (None, headers.get("Range")):
                return 403, {}, b"Auth failed: invalid range"
            return _ranged(self.blobs[url.path.removeprefix("/storage/")], headers.get("Range"))
        api, resolve = _API.fullmatch(url.path), _RESOLVE.fullmatch(url.path)
        if not (found := api or resolve):
            raise Refusal(404, "NoSuchRoute")
        name, authorization = found[1], headers.get("Authorization")
        if name in self.renamed:
            return 307, {"Location": url.geturl().replace(name, self.renamed[name])}, b""
        repo, allowed = self.repos.get(name), authorization == f"Bearer {TOKEN}"
        if repo is None or (repo.access == "private" and not allowed):
            raise Refusal(404 if authorization else 401, "RepoNotFound")
        revision = unquote(resolve[2] if found is resolve else api[3] or "main")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        if found is api:
            return self._describe(name, commit, api[2], unquote(api[4] or ""), url, form)
        path = unquote(resolve[3])
        if repo.access == "gated" and not allowed and path != "README.md":
            raise Refusal(403 if authorization else 401, "GatedRepo")
        return self._resolve(repo.commits[commit], commit, path, headers.get("Range"))

    def _resolve(self, files, commit, path, wanted):
        if path not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        blob, headers = files[path], {"X-Repo-Commit": commit}
        if path.endswith((".md", ".py", "config.json", "tokenizer.json")):
            return 200, headers | {"ETag": f'"{blob}"'}, self.blobs[blob]
        linked = {"X-Linked-Etag": f'"{blob}"', "X-Linked-Size": len(self.blobs[blob])}
        # This server has no route for Xet's own protocol, so a client that follows these headers fails.
        linked |= {"X-Xet-Hash": blob.ljust(64, "0"), "X-Xet-Refresh-Route": f"{self.url}/xet-read-token"}
        with self._lock:
            self._signed.append(0)
            self._bound.append(wanted)
            location = f"{self.storage_url}/storage/{blob}?signature={len(self._signed) - 1}"
        return 302, headers | linked | {"Location": location}, b""

    def _describe(self, name, commit, verb, folder, url, form):
        files = self.repos[name].commits[commit]
        if verb in (None, "revision"):
            return 200, {}, {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        folders = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
        entries = [{"type": "directory", "path": path, "oid": commit} for path in sorted(folders)] + [
            {"type": "file", "path": path, "oid": blob, "size": len(self.blobs[blob])}
            for path, blob in files.items()
        ]
        if verb == "paths-info":
            return 200, {}, [entry for entry in entries if ("paths", entry["path"]) in form]
        if folder and folder not in folders:
            raise Refusal(404, "EntryNotFound")
        query = dict(parse_qsl(url.query))
        depth = None if query.get("recursive", "").lower() == "true" else 1
        inside = [e for e in entries if PurePosixPath(folder) in PurePosixPath(e["path"]).parents[:depth]]
        start = int(query.get("cursor", 0))
        following = urlencode(query | {"cursor": start + PAGE_ENTRIES})
        following = f"{self.pages_url}{quote(url.path, '/%')}?{following}"
        link = {"Link": f'<{following}>; rel="next"'} if start + PAGE_ENTRIES < len(inside) else {}
        return 200, link, inside[start : start + PAGE_ENTRIES]


def _ranged(content, wanted):
    if not wanted:
        return 200, {}, content
    first, last = wanted.removeprefix("bytes=").split("-")
    start, stop = int(first), min(int(last or len(content)) + 1, len(content))
    return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}, content[start:stop]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client that has enough just leaves
            super().handle()

    def log_message(self, *_):
        pass

    def _serve(self):
        hub, url = self.server.hub, urlsplit(self.path)
        form = parse_qsl(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        exchange = Exchange(
            f"{self.command} {self.path}",
            self.headers["Authorization"],
            time.monotonic(),
            self.headers["Host"],
        )
        hub.log.append(exchange)
        fault = hub.fault_for(exchange.route, (exchange.route, self.headers["Range"]))
        kind = fault and fault.kind
        if kind == "stall":
            hub.closing.wait()
        if kind in ("drop", "stall"):
            self.close_connection = True
            return
        try:
            failed = isinstance(kind, int)
            status, headers, body = (
                (kind, fault.headers, b"") if failed else hub.answer(url, self.headers, form)
            )
        except Refusal as refusal:
            status, headers, body = refusal.answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if status == 206 and not kind:
            start = int(re.search(r"\d+", headers["Content-Range"])[0])
            exchange.span = range(start, start + len(body))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if kind == "cut" else body)
        self.close_connection = kind == "cut"

    do_GET = do_HEAD = do_POST = _serve
