import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from corpusmill import cli
from corpusmill.core.errors import CorpusmillError
from corpusmill.project import recipes, revisions
from corpusmill.project.editing import set_params
from corpusmill.settings.params import load_params
from stages import check, ingest
from tests.helpers import ROOT, folder_bytes, run, run_module, write_jsonl


@pytest.fixture(autouse=True)
def git_config(tmp_path_factory, monkeypatch):
    """The only settings that git sees."""
    config = tmp_path_factory.mktemp("git") / "config"
    config.write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.delenv(f"GIT_{role}_NAME", raising=False)
        monkeypatch.delenv(f"GIT_{role}_EMAIL", raising=False)
    return config


@pytest.fixture
def init(monkeypatch):
    """Run the command, and return its error message or None."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["corpusmill", "init", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    return call


def git(folder, *arguments):
    return run(folder, "git", *arguments).stdout.strip()


def repository_with_history(folder):
    git(folder, "init", "--quiet")
    (folder / "notes.txt").write_text("mine")
    git(folder, "add", "notes.txt")
    git(folder, "commit", "--quiet", "--message", "Mine")


def test_a_new_project_is_small_committed_and_needs_no_sync(init, tmp_path, monkeypatch):
    folder = tmp_path / "new" / "a project é"
    assert init(folder) is None
    assert git(folder, "status", "--porcelain", "--ignored") == ""
    assert git(folder, "log", "--format=%an") == "Ada"
    assert "analytics = false" in (folder / ".dvc" / "config").read_text()
    names = git(folder, "ls-files").splitlines()
    assert len(names) <= 40
    assert {name.partition("/")[0] for name in names if "/" in name} == {".dvc", "stages"}
    monkeypatch.chdir(folder)
    params = load_params()
    assert params.quality.sources == {"scripts": 3, "readme": 3}
    assert params.corpus == load_params(ROOT / "recipes/demo.yaml").corpus
    check.main()


@pytest.mark.parametrize("recipe", recipes.recipe_names())
def test_every_recipe_gives_a_valid_project(init, tmp_path, monkeypatch, recipe):
    (tmp_path / "mine.jsonl").write_text("{}")
    data = [] if recipe in ("demo", "full", "fineweb-10bt") else ["--data", tmp_path / "mine.jsonl"]
    assert init(tmp_path / "new", "--recipe", recipe, *data) is None
    monkeypatch.chdir(tmp_path / "new")
    check.main()
    assert len(git(tmp_path / "new", "ls-files").splitlines()) <= 40


@pytest.mark.parametrize(("typed", "written"), [("my: text #1", "{}/my: text #1"), ("p/in", "in")])
def test_data_is_found_from_the_project_wherever_it_was_typed(init, tmp_path, monkeypatch, typed, written):
    monkeypatch.chdir(tmp_path)
    Path(typed).mkdir(parents=True)
    assert init("p", "--data", typed) is None
    params = load_params(tmp_path / "p/params.yaml")
    assert params.sources.local["text"].path == written.format(tmp_path)
    assert [entry.key for entry in params.entries()][1:] == ["held_out", "tokenizer", "shards.pretrain"]


@pytest.mark.parametrize(
    "typed", ["org/set", "hf://datasets/org/set", "https://huggingface.co/datasets/org/set/"]
)
def test_data_may_be_a_hub_dataset(init, tmp_path, typed):
    assert init(tmp_path, "--recipe", "chat", "--data", typed) is None
    sources = load_params(tmp_path / "params.yaml").sources
    assert (sources.hub["set"].dataset, sources.local) == ("org/set", {})


@pytest.mark.parametrize(("more", "name"), [([], "text"), (["--tokens", "2M"], "raw")])
def test_data_may_be_a_url(init, tmp_path, more, name):
    assert init(tmp_path, "--data", "s3://bucket/raw/*.jsonl.gz", *more) is None
    sources = load_params(tmp_path / "params.yaml").sources
    assert (sources.remote[name].url, sources.local) == ("s3://bucket/raw/*.jsonl.gz", {})
    assert "\ns3fs==" in (tmp_path / "requirements.txt").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "https://me:hunter2@127.0.0.1/a"], "--data is refused, since a URL with a user"),
        (["--data", "s3://bucket/raw", "--data", __file__], "both paths and URLs"),
        (["--data", "my/typo.jsonl"], "does not exist"),
        (["--data", "typo"], "does not exist"),
        (["--data", ""], "does not exist"),
        (["--data", "."], "would hold the project itself"),
        (["--data", "a/b", "--recipe", "full"], "takes no --data"),
        (["--data", "a/b", "--data", "c/d"], "--data names the Hub dataset a/b and more"),
        (["--like", "a/b", "--recipe", "chat"], "takes no --like"),
        (["--tokens", "2M", "--recipe", "chat"], "takes no --tokens"),
        (["--like", "a/b"], "Name your text with --data"),
        (["--data", "a/b", "--like", "a/b"], "a/b is both --data and --like"),
    ],
)
def test_data_that_cannot_be_read_writes_nothing(init, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in init("p", *arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("recipe", ["ful", "../params"])
def test_an_unknown_recipe_lists_the_choices(init, tmp_path, recipe):
    assert "Choose one of: chat, " in init(tmp_path / "new", "--recipe", recipe)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name", ["README.md", "params.yaml", "stages/mine.py", "data/sft/mine", "dvc.lock", "stages"]
)
def test_a_file_in_the_way_stops_it_before_anything_is_written(init, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert f"already has {Path(name).parts[0]}," in init(tmp_path)
    assert "already has" in init(tmp_path / "absent" / "..")
    assert folder_bytes(tmp_path) == {name: b"mine"}
    assert len(list(tmp_path.iterdir())) == 1


def test_links_are_not_written_through(init, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "project" / "stages").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "project" / "dvc.yaml").symlink_to(tmp_path / "elsewhere" / "absent")
    assert "already has dvc.yaml, stages" in init(tmp_path / "project")
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_a_file_is_no_folder(init, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "is not a folder" in init(tmp_path / "file")
    assert "Not a directory" in init(tmp_path / "file" / "below")
    assert folder_bytes(tmp_path) == {"file": b"mine"}


def test_other_files_are_left_alone_and_out_of_the_commit(init, tmp_path):
    git(tmp_path, "init", "--quiet")
    for name in ("staged.txt", "loose.txt"):
        (tmp_path / name).write_text("mine")
    git(tmp_path, "add", "staged.txt")
    assert init(tmp_path) is None
    assert git(tmp_path, "status", "--porcelain").splitlines() == ["A  staged.txt", "?? loose.txt"]


def test_a_repository_with_a_history_gets_no_commit(init, tmp_path, capsys):
    repository_with_history(tmp_path)
    assert init(tmp_path) is None
    assert git(tmp_path, "log", "--format=%s") == "Mine"
    assert "A  dvc.yaml" in git(tmp_path, "status", "--porcelain")
    assert "Commit them" in capsys.readouterr().out


def test_a_repository_around_it_is_unchanged(init, tmp_path, monkeypatch, capsys):
    repository_with_history(tmp_path)
    before = folder_bytes(tmp_path / ".git")
    with monkeypatch.context() as hook:
        hook.setenv("GIT_DIR", str(tmp_path / ".git"))
        assert init(tmp_path / "inner") is None
    assert folder_bytes(tmp_path / ".git") == before
    assert git(tmp_path / "inner", "log", "--format=%s") == "Start a corpusmill project"
    assert "repository of its own" in capsys.readouterr().out


def test_a_damaged_repository_is_refused(init, tmp_path):
    (tmp_path / ".git").mkdir()
    assert "Mend it" in init(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".git"]


def test_without_a_git_identity_it_commits_and_says_how_to_set_one(init, tmp_path, git_config, capsys):
    git_config.write_text("[user]\nuseConfigOnly = true\n")
    assert init(tmp_path) is None
    assert git(tmp_path, "log", "--format=%an") == "corpusmill"
    assert "user.email" in capsys.readouterr().err
    assert "[user]" not in (tmp_path / ".git" / "config").read_text()


def test_global_ignore_rules_keep_no_file_out_of_the_commit(init, tmp_path, git_config):
    git_config.with_name("ignore").write_text("*.json\n*.yaml\n")
    git(tmp_path, "config", "--global", "core.excludesFile", git_config.with_name("ignore"))
    assert init(tmp_path) is None
    assert git(tmp_path, "status", "--porcelain", "--ignored") == ""


def test_a_refused_commit_leaves_the_files_staged(init, tmp_path, capsys):
    git(tmp_path, "config", "--global", "commit.gpgSign", "true")
    git(tmp_path, "config", "--global", "gpg.program", "false")
    assert init(tmp_path) is None
    assert "Commit them yourself" in capsys.readouterr().err
    assert "A  dvc.yaml" in git(tmp_path, "status", "--porcelain")


def test_without_git_nothing_is_written(init, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs git" in init(tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_leaves_only_the_users_files(init, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    write_bytes = Path.write_bytes

    def fail_late(path, content):
        if path.parent.name == "stages":
            raise OSError("No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_late)
    assert "No space left" in init(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_install_without_the_pipeline_says_so(init, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "template_root", lambda: tmp_path)
    assert "install corpusmill again" in init(tmp_path / "new")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--version"], "corpusmill "),
        (["--help"], "make a new project"),
        (["init", "--help"], "params.yaml: chat, "),
    ],
)
def test_help_and_version_import_nothing_heavy(tmp_path, arguments, shown):
    result = run_module(
        tmp_path, "corpusmill", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "200"}
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert shown in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "dvc"}


def test_a_crawl_and_its_examples_may_both_be_on_the_hub(init, tmp_path):
    assert init(tmp_path, "--recipe", "crawl", "--data", "org/warcs", "--like", "org/good") is None
    hub = load_params(tmp_path / "params.yaml").sources.hub
    assert {name: source.dataset for name, source in hub.items()} == {
        "crawl": "org/warcs",
        "examples": "org/good",
    }


@pytest.mark.parametrize("crawl", ["org/warcs", "pages"])
def test_without_examples_a_crawl_is_not_selected(init, tmp_path, monkeypatch, capsys, crawl):
    monkeypatch.chdir(tmp_path)
    Path("pages").mkdir()
    assert init("p", "--recipe", "crawl", "--data", crawl) is None
    params = load_params(tmp_path / "p/params.yaml")
    assert [entry.name for entry in params.entries() if entry.key.startswith("sources")] == ["crawl", "clean"]
    assert (params.tokenizer.source, params.shards["pretrain"].source) == ("clean", "clean")
    assert capsys.readouterr().err == ""


def test_every_path_of_a_repeated_flag_is_read_under_a_name_of_its_own(init, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = {"a/text/rows.jsonl": 30, "b/text/rows.jsonl": 2, "c.jsonl": 1}
    for name, count in rows.items():
        write_jsonl(Path(name), [{"text": f"Row {row} of {name}"} for row in range(count)])
    assert init("p", "--data", "a/text", "--data", "b/text", "--data", "c.jsonl", "--data", "c.jsonl") is None
    monkeypatch.chdir("p")
    check.main()
    ingest.main("text")
    assert Counter(pq.read_table("data/raw/text")["file"].to_pylist()) == rows
    assert all(
        str(tmp_path / name) in Path("dvc.yaml").read_text() for name in ("a/text", "b/text", "c.jsonl")
    )
    set_params({"sources.local.text.path": ["../a", "../a/text"]})
    with pytest.raises(CorpusmillError, match="would be read twice"):
        ingest.main("text")


def test_it_names_the_missing_extras_and_then_the_next_command(init, tmp_path, monkeypatch, capsys):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/one.PDF").touch()
    monkeypatch.setattr(revisions, "installed_version", lambda library: None)
    assert init(tmp_path / "local", "--data", tmp_path / "papers") is None
    said = capsys.readouterr().out
    assert "needs the extra `pdf`" in said and said.endswith("  corpusmill build\n")
    pins = (tmp_path / "local/requirements.txt").read_text()
    assert "pypdf==" in pins and "torch" not in pins and "datasets" not in pins
    assert init(tmp_path / "hub", "--data", "org/set") is None
    assert 'pip install "datasets==' in capsys.readouterr().out
