"""The input files of the golden projects, in every format that a local source reads."""

import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tests import helpers
from tests.readers import crawling

ODD = "Zażółć 日本語 1½ “quoted” 🙂 <|endoftext|> <|im_end|>\tand a tab."
BANNER = "Subscribe to our newsletter for more of these speeches."
TEMPLATE = """\
{{ bos_token }}
{%- if tools %}<|turn|>tools
{{ tools | tojson }}<|stop|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>
{%- endfor %}<|stop|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% endif %}"""


def write_inputs():
    prose = helpers.speech_paragraphs(170)
    _write_documents(prose[:110])
    _write_tables(prose[110:130])
    _write_crawl(prose[130:160])
    _write_chats([text[start : start + 150] for text in prose[160:] for start in range(0, 900, 150)])
    _write_tokenizer(Path("model"))
    Path("loud.py").write_text("def process(document):\n    return document.text.upper()\n")


def _write_documents(prose):
    texts = [*prose[:90], prose[50], prose[51] + " Twice.", prose[105], f"{ODD} {prose[108]}", "Short."]
    texts.append(f"{prose[109]} Write to ann@example.com.")
    rows = [{"text": text, "url": f"https://example.com/{n}"} for n, text in enumerate(texts)]
    helpers.write_jsonl(Path("text.jsonl"), rows)
    pairs = [{"prompt": text[:40], "chosen": text[40:90], "rejected": text[90:120]} for text in prose[90:105]]
    helpers.write_jsonl(Path("pairs.jsonl"), pairs)
    Path("notes").mkdir()
    for number in (105, 106):
        Path(f"notes/{number}.md").write_text(prose[number], "utf-8")
    page = f"<html><nav>Home</nav><article><p>{prose[107]}</p></article></html>"
    Path("page.html").write_text(page, "utf-8")
    Path("paper.pdf").write_bytes(
        _pdf(["The lock keeper opens the gates.", "The first barge slides through."])
    )


def _write_tables(prose):
    with Path("table.csv").open("w", encoding="utf-8", newline="") as file:
        rows = ((n, f'{text[:200]}\n"{text[200:300]}"') for n, text in enumerate(prose[:6]))
        csv.writer(file, delimiter=";").writerows([("id", "body"), *rows])
    pq.write_table(pa.table({"text": prose[6:16], "score": [n % 5 for n in range(10)]}), "rows.parquet")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in prose[16:])
    Path("packed.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))


def _write_crawl(prose):
    """Most pages are sound, and each rule for web text has a page to drop or to change."""
    pages = [[*(f"{sentence.rstrip('.')}." for sentence in text.split(". ")), BANNER] for text in prose]
    for lines, text in zip(pages, reversed(prose), strict=True):
        lines += [f"{text[start : start + 90].strip()}." for start in (0, 200, 400)]
    pages[1].append("Call the clerk on +1 202-555-0143 before the end of the week.")
    pages[2].append("Lorem ipsum dolor sit amet, as the printers like to say.")
    pages[3].append("You must enable JavaScript to read the rest of this page.")
    pages[4] += [pages[4][-1]] * 3
    pages[5] = [f"We saw {n} big red barges go." for n in range(12)]
    records = [
        crawling.response(
            crawling.page("".join(f"<p>{line}</p>" for line in lines)),
            url=f"https://{'ads.example.net' if n % 10 == 9 else 'example.org'}/{n}",
        )
        for n, lines in enumerate(pages)
    ]
    records.append(crawling.response("Gone", status="404 Not Found"))
    Path("crawl.warc.gz").write_bytes(b"".join(gzip.compress(record, mtime=0) for record in records))


def _write_chats(texts):
    helpers.write_jsonl(Path("tools.jsonl"), [_tool_chat(n, text) for n, text in enumerate(texts[:24])])
    votes = [
        {"prompt": text[:50], "completion": text[50:], "label": n % 3 > 0}
        for n, text in enumerate(texts[24:44])
    ]
    helpers.write_jsonl(Path("votes.jsonl"), votes)
    helpers.write_jsonl(Path("trees.jsonl"), [_tree(n, text) for n, text in enumerate(texts[44:])])


def _tool_chat(number, text):
    question, answer = {"role": "user", "content": text[:40]}, {"role": "assistant", "content": text[40:100]}
    if number % 3 == 0:
        return {"messages": [question, answer | {"reasoning_content": text[100:]}]}
    if number % 3 == 1:
        again = [{"role": "user", "content": ODD}, {"role": "assistant", "content": text[100:]}]
        return {
            "messages": [{"role": "system", "content": "Be brief."}, question, answer | {"weight": 0}, *again]
        }
    arguments = {"word": text[100:110], "times": number}
    call = {"name": "find", "arguments": json.dumps(arguments) if number % 2 else arguments}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    tool = {"name": "find", "parameters": {"type": "object", "properties": {"word": {"type": "string"}}}}
    return {
        "messages": [question, calling, {"role": "tool", "content": text[110:]}, answer],
        "tools": [{"type": "function", "function": tool}],
    }


def _tree(number, text):
    """An Open Assistant tree, whose better answer comes second."""
    replies = [
        {"role": "assistant", "text": text[40:80], "rank": 1, "replies": []},
        {"role": "assistant", "text": text[80:], "rank": 0, "replies": []},
    ]
    return {
        "message_tree_id": str(number),
        "prompt": {"role": "prompter", "text": text[:40], "replies": replies},
    }


def _write_tokenizer(folder):
    """A folder like a published model's: GPT-2's kind of BPE, with markers and a template of its own."""
    merges = [
        tuple(pair.split()) for pair in ("Ġ t", "h e", "Ġt he", "i n", "Ġ a", "o n", "r e", "Ġ o", "Ġo f")
    ]
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({entry: n for n, entry in enumerate(entries)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tags = [f"<|{name}|>" for name in ("system", "user", "assistant", "tool", "end")]
    tokenizer.add_special_tokens(["<|endoftext|>", "<|begin|>", "<|turn|>", "<|stop|>", *tags])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|begin|>", "eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _pdf(pages):
    """The bytes are spelled out here, so that they do not depend on a library's version."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 400 200] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for text in pages:
        stream, fonts = f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET", "/Resources << /Font << /F1 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {fonts} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    body, size = "%PDF-1.4\n", len(objects) + 1
    table = f"xref\n0 {size}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return f"{body}{table}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n".encode()
