import json

import pytest

from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import chat_values, column_values
from corpusmill.curate.masking import mask_texts

EMAILS = ["ann@example.com", "a.o'neil+news@mail.example.co.uk", "josé@exämple.org"]
EMAILS += [
    f"bo{at}example.net" for at in ("%40", "&#64;", "&#x40;", "＠", " [at] ", "(AT)", "\\@", "@\u200b")
]
EMAILS += ["bo [at] example [dot] net", "li@163.com", "kim@example.zip", "gitte@example.dk"]
EMAILS += ["bo@exam- ple.net", "bo@exam-\nple.net", "bo.lind-\r\n  qvist@example.net", "bo@example.n\xad\net"]
PHONES = [
    *("(212) 555-0100", "212-555-0100", "212.555.0100", "1-800-555-0100", "+1 212 555 0100", "+12125550100"),
    *("+44 (0)20 7946 0958", "020 7946 0958", "07700 900123", "(02) 5550 1234"),
    *("01 99 00 12 34", "+33.1.99.00.12.34"),
    *("312\u2011555\u20110177", "312–555–0177", "(312)\xa0555-0177", "(312)&nbsp;555&#8209;0177"),
    *("+44\u202f20\u202f7946\u202f0958", "%2B1%20312%20555%200177", "０９０－５５５０－１２３４"),
    *("+34 612 345 678", "+351 912 345 000", "+298 201 234", "+4520123456", "+86 138 001 380 00"),
]
FRAMES = ["{}", "Try {}.", "<{}>, or", "'{}'", "联系{}谢谢", "to:{} {}\n{},{}", r'{{"body": "Hi\n{}"}}']


def masked(text):
    return mask_texts(mask_texts(as_text_array([text]), "emails"), "phones")[0].as_py()


@pytest.mark.parametrize("secret", EMAILS + PHONES)
def test_only_the_address_or_number_is_replaced(secret):
    placeholder = "[EMAIL]" if secret in EMAILS else "[PHONE]"
    for frame in FRAMES:
        assert masked(frame.format(*[secret] * 4)) == frame.format(*[placeholder] * 4)


@pytest.mark.parametrize(
    "text",
    [
        "@user wrote a@b and x @ y.T",
        "2024-01-15, 01-15-2024, 01.02.2024, 1999-2004 at 10:30:15 +0100",
        "$1,234,567.89 or 1 234 567 890, up +12.3456789",
        "ISBN 978-0-306-40615-7, 192.168.100.200, v1.212.555.0100",
        "id 2125550100, part 212-555-0100-7, sum 5+123456789, sizes 200 300 1000",
        "y = a@b.reshape(2, 3) + u@v.to(d) + (h@fc.weight) + w@z.shape[0] + p@q.mT - x@net.out_proj",
        'out = x@model.embedding, "a\\n@pytest.fixture"',
        "up +25 400 000. Then +3\u202f250\u202f125\u202f500 euros",
        "+12.500.000.000.000, +45000000, 7 020 300 400 t",
        "CA 93241-1413, MA 02139-4307",
        "icon@3x.4f2a.webp, url(hero%402x.JPG), getty@tty1.service and vue@3.4.1-beta.one or x@self.weight",
        "git@example.org:me/app.git, ssh://deploy@example.org/srv, scp a pi@example.org:~/b me@a.org:/c",
        "Reader/312.400.5521, version 312.400.5521, tool==312.400.5521, part 312\u2011555\u20110177\u20112",
    ],
)
def test_look_alikes_are_left(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tel/312.555.0177 or 312-555-0177/312-555-0178", "Tel/[PHONE] or [PHONE]/[PHONE]"),
        ("logo@2x.png by bo@example.net:hunter2", "logo@2x.png by [EMAIL]:hunter2"),
        ("bo@example.net.pdf from m.git@example.net", "[EMAIL] from [EMAIL]"),
        (
            "bo@example.net(work), to = bo@example.de, bo@example.org[1]",
            "[EMAIL](work), to = [EMAIL], [EMAIL][1]",
        ),
        ("Tel: +25 400 000, bo@example.net-\nthen", "Tel: [PHONE], [EMAIL]-\nthen"),
        ("bo@example.net: see a/b", "[EMAIL]: see a/b"),
    ],
)
def test_a_look_alike_shields_nothing_else(text, expected):
    assert masked(text) == expected


def test_masks_reach_the_chat_column_and_leave_the_users_columns(curate):
    call = {"arguments": json.dumps({"to": "é\nbo@example.net", "tel": "312-555-0177"}, ensure_ascii=False)}
    cells, urls = [{"rejected": [call], "label": True}, None], ["mailto:bo@example.net", None]
    result = curate(["a", "b"], chats=cells, columns={"url": urls}, mask_emails=True, mask_phones=True)
    cell, absent = chat_values(result.table)
    assert json.loads(json.loads(cell)["rejected"][0]["arguments"]) == {"to": "é\n[EMAIL]", "tel": "[PHONE]"}
    assert (absent, column_values(result.table, "url")) == (None, urls)
    assert result.metrics["noted"] == {"documents_with_masked_emails": 1, "documents_with_masked_phones": 1}


def test_one_huge_word_is_handled():
    text = "a" * 2_000_000 + "@" + "1-" * 500_000
    assert masked(text) == text


def test_turns_are_masked_with_their_text_and_keep_roles_and_targets(curate, small_pieces):
    def chat(*contents):
        roles = ("user", "assistant")
        return [{"role": r, "content": c, "train": r != "user"} for r, c in zip(roles, contents, strict=True)]

    def text(turns):
        return "\n".join(turn["content"] for turn in turns) if turns else "plain " * 4000

    chats = [None, chat("I'm ann@example.com", "212-555-0100"), chat("I'm bo@example.com", "212-555-0199")]
    chats += [chat("Hi", "Hello"), None]
    result = curate(list(map(text, chats)), turns=chats, mask_emails=True, mask_phones=True, dedup="exact")
    expected = [None, chat("I'm [EMAIL]", "[PHONE]"), chat("Hi", "Hello")]
    assert result.table["turns"].to_pylist() == expected
    assert result.texts == list(map(text, expected))
    assert result.metrics["noted"] == {"documents_with_masked_emails": 1, "documents_with_masked_phones": 1}


def test_a_hyphen_does_not_join_two_turns(curate):
    turns = [{"role": "user", "content": content, "train": False} for content in ("I am-", "bo@example.net")]
    assert curate(["I am-\nbo@example.net"], turns=[turns], mask_emails=True).texts == ["I am-\n[EMAIL]"]


def test_a_mask_in_the_turns_alone_is_counted(curate):
    turns = [None, [{"role": "user", "content": "ann@example.com", "train": False}]]
    result = curate(["bo@example.com", "A passage."], turns=turns, mask_emails=True)
    assert result.metrics["noted"] == {"documents_with_masked_emails": 2}


def test_each_mask_has_its_own_setting(curate):
    text = "ann@example.com 212-555-0100"
    assert curate([text], mask_emails=True).texts == ["[EMAIL] 212-555-0100"]
    assert curate([text], mask_phones=True).texts == ["ann@example.com [PHONE]"]
