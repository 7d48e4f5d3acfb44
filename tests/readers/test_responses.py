import codecs
import struct
import zlib

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.files import zstd
from tests.readers.crawling import SENTENCE, page, record, response
from tests.readers.reading import column, snapshot_of, texts_of

pytestmark = pytest.mark.usefixtures("in_project")

HTTP = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n" + page().encode()
RUSSIAN = "Смотритель открывает верхние ворота шлюза в семь часов утра."


def page_of(text, head=""):
    return page("<p>@</p>", head).encode().replace(b"@", text)


@pytest.mark.parametrize(
    ("label", "content", "text"),
    [
        ("Shift_JIS", "②号の﨑の水門".encode("cp932"), "②号の﨑の水門"),
        ("EUC-JP", b"\xad\xa2" + "号の水門".encode("euc_jp"), "②号の水門"),
        ("ks_c_5601-1987", "쀍 수문".encode("cp949"), "쀍 수문"),
        ("big5", "佢哋嘅水閘".encode("big5hkscs"), "佢哋嘅水閘"),
        ("gb2312", b"\x80" + "五，船闸𠀀".encode("gb18030"), "€五，船闸𠀀"),
        ("tis-620", "“ประตูน้ำ”".encode("cp874"), "“ประตูน้ำ”"),
        ("iso-2022-jp", "水門を開く".encode("iso2022_jp"), "水門を開く"),
    ],
)
def test_a_label_means_what_it_means_to_a_browser(label, content, text):
    in_meta = page_of(content, f"<!--{' ' * 2000}--><meta charset={label}>")
    served = response(page_of(content), media=f"text/html; charset={label}")
    assert texts_of("a.warc", served + response(in_meta)) + texts_of("a.html", in_meta) == [text] * 3


def test_wrong_declarations_give_way_and_garbled_pages_are_named(capsys):
    latin, utf8 = "text/html; charset=latin1", "text/html; charset=utf-8"
    records = [
        response(codecs.BOM_UTF8 + page_of("Tür auf".encode() + b"\xff"), media=latin),
        response(page_of(RUSSIAN.encode() + b"\xff"), media=latin),
        response(page_of(b"The gate \xe9 opens", "<meta charset=utf-16>")),
        response(page_of(RUSSIAN.encode("koi8-r"), "<meta charset=koi8-r>"), media=utf8),
        response(page_of(RUSSIAN.encode("cp1251")), media="text/html; charset=none"),
        response(page_of(RUSSIAN.encode("cp1251"), "<meta charset=utf-8>"), media=utf8),
        record(RUSSIAN.encode("cp1251"), "conversion", "text/plain"),
    ]
    snapshot = snapshot_of("a.warc", b"".join(records))
    assert column(snapshot) == [
        "Tür auf\ufffd",
        f"{RUSSIAN}\ufffd",
        "The gate \ufffd opens",
        RUSSIAN,
        RUSSIAN,
    ]
    assert snapshot.manifest["dropped"] == {"garbled_page": 2}
    assert "a.warc, line 6; a.warc, line 7" in capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "codec"), [("shift_jis", "cp932"), ("cp932", "cp932")])
def test_the_setting_outranks_the_server(encoding, codec):
    content = response(page_of("②号".encode(codec)), media="text/html; charset=koi8-r")
    assert texts_of("a.warc", content, encoding=encoding) == ["②号"]


def test_pages_in_odd_records_are_read():
    deflated = zlib.compress(page().encode(), wbits=-15)
    chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(deflated), deflated)
    records = [
        response(page(), media="application/pdf", Identified_Payload_Type="text/html"),
        response(page(), Identified_Payload_Type="text/x-php"),
        response(f"<p>{SENTENCE}", Identified_Payload_Type="text/plain"),
        *(
            response(page(), media=media)
            for media in ("application/octet-stream", '"text/html"', "*/*", "html")
        ),
        response(page(), media="text/plain"),
        response(page(), f"Set-Cookie: {'a' * 100_000}", Note="a" * 100_000),
        response(deflated, "Content-Encoding: deflate"),
        response(chunks, "Content-Encoding: Deflate", "Transfer-Encoding: chunked"),
        record(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + HTTP),
        record(HTTP, media="Application/HTTP;msgtype=response"),
        record(HTTP).replace(b"Content-Type: application/http; msgtype=response\r\n", b""),
    ]
    assert texts_of("a.warc", b"".join(records)) == [SENTENCE] * len(records)


def test_plain_text_is_kept_whole_and_noise_is_not():
    records = [
        response("1 <b> 2\r\n  café".encode("latin1"), media="text/plain; charset=latin1"),
        response("User-agent: *", media="text/plain", url="https://example.org/robots.txt"),
        record(b"Saving to: index.html", "resource", "text/plain", "metadata://wget.log"),
        response(b"some words in a report", Identified_Payload_Type="application/msword"),
        response(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0 some words"),
        response('[{"gate": "<b>open</b>"}]'),
        response("gate,open", media="application/octet-stream"),
    ]
    snapshot = snapshot_of("a.warc", b"".join(records))
    assert (column(snapshot), snapshot.manifest["dropped"]) == (["1 <b> 2\n  café"], {"not_a_page": 6})


def test_segments_are_joined_and_a_page_that_lacks_one_is_dropped():
    def segments(name):
        later = {"kind": "continuation", "Segment_Origin_ID": name}
        yield record(HTTP[:250], Record_ID=name, Segment_Number=1)
        yield record(HTTP[250:280], Segment_Number=2, **later)
        yield record(HTTP[280:], Segment_Number=3, Segment_Total_Length=len(HTTP), **later)

    a, b, c = map(list, map(segments, "abc"))
    snapshot = snapshot_of("a.warc", b"".join([a[0], b[0], a[1], b[2], a[2], c[0]]))
    assert (column(snapshot), column(snapshot, "line")) == ([SENTENCE], [1])
    assert snapshot.manifest["dropped"] == {"incomplete_page": 2}


@pytest.mark.parametrize("pack", [bytes, zstd.compress])
def test_a_zstd_file_may_begin_with_its_dictionary(pack):
    records = [response(page(f"<p>{SENTENCE} {number}</p>")) for number in range(40)]
    dictionary = zstd.train_dict(records, 1000)
    stored = pack(dictionary.dict_content)
    content = struct.pack("<II", 0x184D2A5D, len(stored)) + stored
    content += b"".join(zstd.compress(each, zstd_dict=dictionary) for each in records[:2])
    assert texts_of("a.warc.zst", content) == [f"{SENTENCE} 0", f"{SENTENCE} 1"]
    with pytest.raises(CorpusmillError, match="cut off or damaged"):
        snapshot_of("a.warc.zst", content[:60])
