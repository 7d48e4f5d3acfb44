"""Sources at a URL, against servers on loopback. A local source of the same files is the reference."""

import base64
import gzip
import io
import json
import random
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import quote

import fsspec.config
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import CorpusmillError, Project, read
from corpusmill.core.memo import remembering
from corpusmill.project.checks import refuse_known_faults
from corpusmill.project.sync import sync
from corpusmill.readers import downloads, remote, retries
from corpusmill.settings.params import load_params, parse_params
from tests.helpers import folder_bytes, run_stages
from tests.readers import packing
from tests.servers import SIGNATURE, WebServer, put, s3_server

LISTING = Path("listings/web.json")
HABITS = {
    "ranges": {},
    "signed links": {"signs": True},
    "dates alone": {"etags": False},
    "no ranges": {"ranges": False},
    "no version": {"etags": False, "dates": False},
    "no length": {"ranges": False, "lengths": False},
}


@pytest.fixture
def server(tmp_path, monkeypatch, loopback_only):
    """A web server of `tmp_path/site`. Blocks are small, so that a small file takes many requests."""
    (tmp_path / "site/raw").mkdir(parents=True)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(retries, "FIRST_WAIT", 0)
    monkeypatch.setattr(downloads, "BLOCK", 1 << 10)
    with WebServer(tmp_path / "site") as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        yield server


def texts(seed, count=40):
    draw = random.Random(seed)
    return [" ".join(f"w{draw.randrange(9999)}" for _ in range(200)) + "." for _ in range(count)]


def lines(seed, count=40):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts(seed, count)).encode()


def publish(server, files):
    for name, content in files.items():
        (path := server.folder / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def every_kind():
    parquet, zipped, tarred = io.BytesIO(), io.BytesIO(), io.BytesIO()
    pq.write_table(pa.table({"text": texts(1)}), parquet, row_group_size=10)
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("inner.jsonl", lines(2))
    with tarfile.open(fileobj=tarred, mode="w:gz") as archive:
        (member := tarfile.TarInfo("inner.jsonl")).size = len(lines(3))
        archive.addfile(member, io.BytesIO(lines(3)))
    return {
        "a.parquet": parquet.getvalue(),
        "b.zip": zipped.getvalue(),
        "c.tar.gz": tarred.getvalue(),
        "empty.txt": b"",
        "more/one & 100% né #1.txt": b"An odd name.",
        "more/test.jsonl.gz": gzip.compress(lines(4)),
        "more/train.jsonl.gz": gzip.compress(lines(5)),
        "_SUCCESS": b"Not data.",
    }


def build(url, **settings):
    Path("params.yaml").write_text(json.dumps({"sources": {"remote": {"web": {"url": url, **settings}}}}))
    run_stages(Path(), "download web")
    return [document.text for document in Project().documents("web")]


def refresh():
    return remote.refresh(load_params().sources.remote["web"], LISTING)


def on_disk(server, **settings):
    return [document.text for document in read(server.folder / "raw", **settings)]


@pytest.mark.parametrize("habit", HABITS)
def test_any_web_server_gives_what_a_local_folder_does(server, habit, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCKS_KEPT", 30)
    vars(server).update(HABITS[habit])
    publish(server, every_kind())
    assert build(f"{server.url}/raw") == on_disk(server) != []
    assert SIGNATURE.encode() not in b"".join(folder_bytes(Path()).values())


@pytest.fixture(params=["s3", "gs"])
def bucket(request, server, tmp_path, monkeypatch):
    """A bucket's URL, and a function that puts files both into it and into the server's folder."""
    if request.param == "gs":
        yield "gs://raw", lambda files: publish(server, files)
        return

    def upload(files):
        publish(server, files)
        for name, content in files.items():
            put(f"{address}/raw/{quote(name)}", content)

    with s3_server(tmp_path / "s3.log", "raw") as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        yield "s3://raw", upload


def test_a_bucket_gives_what_a_local_folder_does_and_its_changes_are_errors(server, bucket, monkeypatch):
    monkeypatch.setattr(downloads, "BLOCK", 1 << 13)
    url, upload = bucket
    upload(every_kind())
    assert build(url) == on_disk(server)
    assert build(f"{url}/*/*.jsonl.gz", split="test") == texts(4)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert build(f"{url}/more/train.jsonl.gz") == texts(5)
    with pytest.raises(CorpusmillError, match=r"(nothing|no files to read) at .*rare"):
        build(url.replace("raw", "rare"))

    def replace_first(*arguments, **options):
        upload({"b.zip": every_kind()["b.zip"].replace(b"w1", b"w2")})
        return open_listed(*arguments, **options)

    open_listed = remote._Places.open
    monkeypatch.setattr(remote._Places, "open", replace_first)
    with pytest.raises(CorpusmillError, match=r"b\.zip changed while it was being read"):
        build(f"{url}/b.zip")


def test_patterns_lists_and_include_choose_the_files(server):
    publish(server, {name: name.encode() for name in ("a.txt", "b.md", "x/c.txt", "x/y/d.txt")})
    top = f"{server.url}/raw"
    assert build(f"{top}/*.txt") == ["a.txt"]
    assert build(f"{top}/**/*.txt") == ["a.txt", "x/c.txt", "x/y/d.txt"]
    assert build(f"{top}/", include=["*.txt", "!y/"]) == ["a.txt", "x/c.txt"]
    assert build([f"{top}/x/y/", f"{top}/b.md?download=true"]) == ["x/y/d.txt", "b.md"]
    for url, message in (
        ([f"{top}/x/", f"{top}/x/c.txt"], "c.txt twice"),
        (f"{top}/*.csv", "no files to read"),
        (f"{top}/lost.txt", "nothing at .*lost.txt"),
    ):
        with pytest.raises(CorpusmillError, match=message):
            build(url)


def test_the_listing_holds_a_source_still_until_it_is_refreshed(server, capsys):
    publish(server, {"a.jsonl": lines(1), "b.jsonl": lines(2)})
    url = f"{server.url}/raw/"
    first, built = build(url), folder_bytes(Path())
    assert refresh() == "no change (2 listed)"
    publish(server, {"c.jsonl": lines(3)})
    assert build(url) == first and folder_bytes(Path()) == built
    assert "new files are not read until" in capsys.readouterr().err

    publish(server, {"a.jsonl": lines(4)})
    with pytest.raises(CorpusmillError, match=r"a\.jsonl has changed since listings/web\.json"):
        build(url)
    (server.folder / "raw/b.jsonl").unlink()
    assert refresh() == "1 new, 1 changed, 1 removed (2 listed)"
    assert build(url) == texts(4) + texts(3)

    LISTING.write_text("<<<<<<< ours")
    with pytest.raises(CorpusmillError, match=r"can't be read.*--refresh"):
        build(url)
    assert refresh() == "2 new (2 listed)"


@pytest.mark.parametrize("habit", HABITS)
def test_a_file_that_changes_after_the_listing_is_an_error(server, habit, monkeypatch):
    vars(server).update(HABITS[habit])
    publish(server, {"a.pdf": b"%PDF-1.4\n" + lines(1)})

    def replace_first(*arguments, **options):
        publish(server, {"a.pdf": b"%PDF-1.4\n" + lines(2)})
        return open_listed(*arguments, **options)

    open_listed = remote._Places.open
    monkeypatch.setattr(remote._Places, "open", replace_first)
    with pytest.raises(CorpusmillError, match=r"a\.pdf changed while it was being read"):
        build(f"{server.url}/raw/a.pdf")
    assert not Path("data/raw/web").exists() and not LISTING.exists()


def test_a_file_that_changes_during_its_one_download_is_an_error(server):
    server.ranges = False
    publish(server, {"a.jsonl": lines(1)})
    server.while_sending = lambda span: span or publish(server, {"a.jsonl": lines(2)})
    with pytest.raises(CorpusmillError, match=r"a\.jsonl changed while it was being read"):
        build(f"{server.url}/raw/a.jsonl")


@pytest.mark.parametrize("habit", ["ranges", "no ranges"])
def test_faults_and_cut_connections_are_waited_out(server, habit):
    vars(server).update(HABITS[habit])
    publish(server, {"a.jsonl": lines(1)})
    faults = [503, None, 429, None, None, 500, None, None, None]

    def fail(name, start):
        server.most_bytes = 5000 if faults else None
        return faults.pop(0) if faults else None

    server.before = fail
    assert build(f"{server.url}/raw/a.jsonl") == texts(1) and not faults


def test_a_server_that_asks_for_a_long_pause_gets_an_error(server, monkeypatch):
    publish(server, {"a.txt": b"Later."})
    server.before = lambda *_: 429
    answer = server.RequestHandlerClass.answer
    monkeypatch.setattr(
        server.RequestHandlerClass,
        "answer",
        lambda self, *given: answer(self, *given, {"Retry-After": "7200"}),
    )
    with pytest.raises(CorpusmillError, match=r"a\.txt asks for a pause of 7200 s"):
        build(f"{server.url}/raw/a.txt")


def test_a_budget_ends_the_download(server):
    publish(server, {f"{number}.jsonl": lines(number) for number in range(8)})
    assert build(f"{server.url}/raw/", max_documents=5) == texts(0)[:5]
    assert sum(size for _, size in server.served) < 2 * len(lines(0))


def test_a_remembered_file_is_not_downloaded_again(server, monkeypatch, tmp_path):
    monkeypatch.delenv("CORPUSMILL_MEMO")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("corpusmill.readers.groups.BLOCK_BYTES", 1000)
    publish(server, {"a.jsonl": lines(1)})
    for name, seed in (("b.jsonl", 2), ("c.jsonl", 3)):
        publish(server, {name: lines(seed)})
        LISTING.unlink(missing_ok=True)
        server.served.clear()
        with remembering("download@web"):
            assert build(f"{server.url}/raw/") == on_disk(server)
    assert [size for name, size in server.served if name != "c.jsonl"] == [1, 1]
    server.served.clear()
    with remembering("download@web"):  # Nor does a change in the list of URLs download them.
        assert build([f"{server.url}/raw/{name}.jsonl" for name in "abc"]) == on_disk(server)
    assert {size for _, size in server.served} == {1}


def test_what_include_left_of_an_archive_is_not_remembered(server, monkeypatch, tmp_path):
    monkeypatch.delenv("CORPUSMILL_MEMO")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    publish(server, {"a.txt": b"Alone.", "b.zip": packing.zipped({"c.md": b"Packed."})})
    urls = [f"{server.url}/raw/{name}" for name in ("a.txt", "b.zip")]
    for include, texts in ((["*.txt"], ["Alone."]), (["*.txt", "*.md"], ["Alone.", "Packed."])):
        with remembering("download@web"):
            assert build(urls, include=include) == texts


def test_a_login_comes_from_netrc_and_no_error_shows_a_signed_link(server, tmp_path):
    publish(server, {"a.txt": b"Private."})
    server.login, server.signs = "Basic " + base64.b64encode(b"me:hunter2").decode(), True
    with pytest.raises(CorpusmillError, match=r"refused \(HTTP 401\).*netrc"):
        build(f"{server.url}/raw/a.txt")
    (tmp_path / "empty").write_text("machine 127.0.0.1 login me password hunter2\n")
    assert build(f"{server.url}/raw/a.txt") == ["Private."]
    assert b"hunter2" not in b"".join(folder_bytes(Path()).values())
    for status in (403, 503):
        server.before = lambda *_, status=status: status
        with pytest.raises(CorpusmillError, match=f"HTTP {status}") as error:
            build(f"{server.url}/raw/a.txt")
        assert SIGNATURE not in str(error.value) and error.value.__context__ is None


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1/a.txt",
        "http://me:a/b hunter2@127.0.0.1/a.txt",
        "http://hunter2@127.0.0.1/a.txt",
        "http://127.0.0.1/a.txt?download=true&k=hunter2",
        "http://127.0.0.1/a.txt#hunter2",
        f"http://127.0.0.1/ghp_hunter2{'a' * 29}/a.txt",
        "s3://key:a/hunter2@bucket/raw",
        "s3://bucket/a.txt?X-Amz-Signature=hunter2",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_shown(url):
    for entry in ({"url": url}, {"url": ["s3://bucket/a?/year=1", url]}):
        with pytest.raises(CorpusmillError, match="could hold a secret") as error:
            parse_params(json.dumps({"sources": {"remote": {"web": entry}}}))
        assert "hunter2" not in str(error.value)
    for sources in ({"local": {"web": {"path": url}}}, {"remote": {"web": url}}):
        with pytest.raises(CorpusmillError) as error:
            parse_params(json.dumps({"sources": sources}))
        assert "hunter2" not in str(error.value)


def test_a_benchmark_in_a_folder_must_name_its_split(server):
    Path("params.yaml").write_text(
        f"sources: {{remote: {{quiz: {{url: '{server.url}/raw'}}}}}}\nheld_out: {{quiz: null}}"
    )
    sync(load_params())
    with pytest.raises(CorpusmillError, match=r"Set sources\.remote\.quiz\.split"):
        refuse_known_faults(load_params())
