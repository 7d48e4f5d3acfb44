import pytest

from tests.helpers import ROOT
from tests.readers.reading import column, jsonl, snapshot_of, texts_of, write

pytestmark = pytest.mark.usefixtures("in_project")

# Put together at run time, so that this file holds nothing that a scanner would report.
FILL = "aB3dE6gH9" * 12
KEY_START = "-----BEGIN {}PRIVATE" + " KEY-----"
KEY = KEY_START.format("RSA ") + f"\n{FILL[:64]}" * 20
SECRETS = [
    KEY,
    KEY_START.format("") + "\\n" + FILL,
    KEY_START.format("EC ") + "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A\n\n" + FILL,
    "AKIA" + FILL[:16].upper(),
    *(prefix + FILL[:length] for prefix, length in {"hf_": 34, "ghp_": 36, "AIza": 35, "sk-": 48}.items()),
    *(prefix + FILL for prefix in ("github_pat_", "glpat-", "sk-proj-", "sk-ant-", "xoxb-12-", "sk_live_")),
    *(
        f"{scheme}://app:{FILL[:12]}@db.internal/app"
        for scheme in ("postgres", "mongodb+srv", "mysql+pymysql")
    ),
    "redis://" + ":hunter2@10.0.0.1:6379",
    "AKIAIOSFODNN7EXAMPLE, and ours: AKIA" + FILL[:16].upper(),
]


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
def test_a_file_with_a_secret_is_left_out_and_named(secret, capsys):
    write({"p/a.py": f'é = "{secret}"\n', "p/b.py": "fine"})
    snapshot = snapshot_of("p")
    assert (column(snapshot), snapshot.manifest["listed"]) == (["fine"], {"secret": ["p/a.py"]})
    warning = capsys.readouterr().err
    assert "p/a.py" in warning and secret not in warning
    assert len(texts_of("p", secrets="keep")) == 2


def test_talk_about_secrets_is_kept():
    talk = [
        f"A key starts with {KEY_START.format('')}, then its body.",
        f"{KEY_START.format('')} marks a key. Ours has the fingerprint {FILL}.",
        "export HF_TOKEN=hf_...",
        f"task-{FILL}",
        "hf_hub_download and sk-learn",
        "AKIAIOSFODNN7EXAMPLE",
        "aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
        "postgres://app@localhost:5432/app",
        *(
            f"postgres://app:{blank}@localhost/app"
            for blank in ("password", "YOUR_PASSWORD", "${PW}", "<pw>", "{}", "%s", "****", "xxx", "app")
        ),
    ]
    assert texts_of("a.txt", "\n".join(talk), separator="\n") == talk
    assert texts_of("a.jsonl", jsonl({"text": text} for text in talk)) == talk


def test_of_rows_only_the_one_with_the_secret_goes():
    chat = [{"role": "user", "content": KEY}, {"role": "assistant", "content": "Revoke it."}]
    rows = [{"text": "a"}, {"text": KEY}, {"text": "title", "messages": chat}, {"text": "b"}]
    snapshot = snapshot_of("a.jsonl", jsonl(rows))
    assert column(snapshot) == ["a", "b"]
    assert snapshot.manifest["listed"] == {"secret": ["a.jsonl, line 2", "a.jsonl, line 3"]}


@pytest.mark.parametrize("note", [KEY, ["a", f"b\n{SECRETS[4]}"], {"a": {"b": KEY}}], ids=range(3))
def test_a_kept_column_is_searched(note):
    rows = [{"text": "a", "note": note}, {"text": "b"}, {"text": "c", "note": "fine"}]
    snapshot = snapshot_of("a.jsonl", jsonl(rows), columns=["note"])
    assert (column(snapshot), snapshot.manifest["listed"]) == (["b", "c"], {"secret": ["a.jsonl, line 1"]})
    assert texts_of("a.jsonl", where={"note": {"not": None}}) == ["a", "c"]


@pytest.mark.parametrize("cut", [{"section_chars": 40}, {"separator": "\n"}, {"separator": "\n\n"}])
@pytest.mark.parametrize(
    "key", [KEY, f"{KEY}\nab==\n-----END RSA PRIVATE KEY-----", SECRETS[2]], ids=range(3)
)
def test_cutting_a_file_lets_no_part_of_a_key_through_and_keeps_the_rest(cut, key, monkeypatch):
    monkeypatch.setattr("corpusmill.readers.files.BLOCK_BYTES", 500)
    before, after = "These notes come before it.", "And those come well after it."
    texts = texts_of("a.txt", f"{before}\n\n{key}\n\n{after}\n\n{after}", **cut)
    assert (texts[0], texts[-1]) == (before, after)
    assert set(" ".join(texts).split()) <= set(f"{before} {after}".split())


@pytest.mark.parametrize("folder", ["corpusmill", "stages", "docs", "tests"])
def test_the_projects_own_files_hold_none(folder):
    dropped = snapshot_of(ROOT / folder, include=["*.py", "*.md"]).manifest["dropped"]
    assert "secret" not in dropped
