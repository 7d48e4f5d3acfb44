"""Made-up pages and WARC records."""

SENTENCE = "The lock keeper opens the upper gates at seven, and the first barge of the day slides through."


def page(content=f"<p>{SENTENCE}</p>", head=""):
    return (
        f"<!DOCTYPE html><html><head>{head}<title>Canal</title><script>var x;</script></head><body>"
        '<nav><a href="/">Home</a></nav><div class="cookieBanner">We use cookies</div>'
        f"<div>{content}</div><footer>All rights reserved</footer></body></html>"
    )


def record(
    body, kind="response", media="application/http; msgtype=response", url="https://example.org/", **more
):
    fields = f"WARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: 2024-05-06T07:08:09Z\r\n"
    fields += "".join(f"WARC-{name.replace('_', '-')}: {value}\r\n" for name, value in more.items())
    head = f"WARC/1.0\r\n{fields}Content-Type: {media}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body + b"\r\n\r\n"


def response(body, *headers, status="200 OK", media="text/html", **fields):
    head = "\r\n".join([f"HTTP/1.1 {status}", f"Content-Type: {media}", *headers, "", ""])
    return record(head.encode() + (body.encode() if isinstance(body, str) else body), **fields)
