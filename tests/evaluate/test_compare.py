import csv
from pathlib import Path

import pytest
from tokenizers import Tokenizer, normalizers

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import load_params
from stages import compare
from tests.helpers import make_snapshot, read_metrics

GPT2 = {"gpt2": {"repo": "openai-community/gpt2"}}


def test_each_target_has_its_own_verdict_and_the_mean_is_theirs(sources, command):
    sources(held_out={"speeches": 40, "code": 40})
    found = command("compare more code speeches --json")
    more, code, speeches = found["candidates"]
    assert (found["format_version"], found["tokenizer"]) == (1, "bytes")
    assert [each["name"] for each in found["candidates"]] == ["more", "code", "speeches"]
    assert (more["verdict"], more["difference"], more["interval"]) == ("baseline", 0, [0, 0])
    assert {name: each["verdict"] for name, each in code["targets"].items()} == {
        "code": "better",
        "speeches": "worse",
    }
    assert speeches["verdict"] == "within_noise"  # though it holds the scored documents
    assert code["bits_per_byte"] == pytest.approx(
        sum(t["bits_per_byte"] for t in code["targets"].values()) / 2, abs=1e-4
    )
    assert code["difference"] == pytest.approx(code["bits_per_byte"] - more["bits_per_byte"], abs=1e-4)
    assert code["interval"][0] < code["difference"] < code["interval"][1]
    assert 90_000 < found["tokens"] <= 110 * 1001  # what is left of the code


def test_without_held_out_a_source_that_is_trained_on_gives_a_fifth_of_its_documents(sources, command):
    sources()
    assert command("compare speeches code --on code --json")["targets"]["code"]["documents"] == 31
    assert command("compare speeches code --on more --json")["targets"]["more"]["documents"] == 180
    assert "Each trains on that many" in command("compare speeches code --on more --tokens 151000")
    table = command("compare code speeches --on more --tokens 5e4")
    assert "50,000 bytes" in table and "speeches is better than code, and equals it with" in table


def test_a_selection_by_the_scored_text_is_refused(sources, command, corpora):
    made = {"selected": {"best": {"source": "speeches", "like": "more", "keep": 0.5}}}
    sources(made)
    make_snapshot(Path("data/raw/best"), corpora["speeches"][:90])
    with pytest.raises(CorpusmillError, match="flatters"):
        command("compare speeches best --on more --tokens 2e4")
    sources(made, held_out={"more": 40})
    assert "95% interval" in command("compare speeches best --on more --tokens 2e4")


def test_the_stage_gives_the_figures_of_the_command_at_any_worker_count(
    sources, command, monkeypatch, small_pieces
):
    sources(held_out={"more": 40}, pretrained=GPT2, compare={"c": {"candidates": ["code", "speeches"]}})
    monkeypatch.setenv("CORPUSMILL_WORKERS", "1")
    compare.main("c")
    monkeypatch.setenv("CORPUSMILL_WORKERS", "3")
    found, metrics = command("compare code speeches --json"), read_metrics("compare_c")
    printed, stored = found["candidates"][1], metrics["candidates"]["speeches"]
    assert metrics["tokenizer"] == found["tokenizer"] == "data/pretrained/gpt2"
    assert [stored["low"], stored["high"]] == printed["interval"] and stored["verdict"] == "better"
    assert stored["tokens_to_equal"] == printed["tokens_to_equal"]
    with Path("metrics/compare_c.csv").open() as file:
        assert [float(row["difference"]) for row in csv.DictReader(file)] == [0, printed["difference"]]
    deps = pipeline(load_params())["stages"]["compare"]["do"]["deps"]
    assert {"data/pretrained/gpt2", "data/held_out", "data/raw/code", "data/raw/speeches"} <= set(deps)


def test_the_transformer_gives_a_verdict_on_the_same_text(sources, command):
    sources(held_out={"more": 5})
    ngram, transformer = (
        command(f"compare code speeches --tokens 8200 --model {model} --json")
        for model in ("ngram", "transformer")
    )
    assert transformer["targets"] == ngram["targets"] and transformer["model"] == "transformer"
    assert transformer["candidates"][1]["difference"] < 0
    assert ngram["candidates"][1]["bits_per_byte"] < transformer["candidates"][1]["bits_per_byte"] < 6


def test_a_lossy_tokenizer_a_small_target_and_a_single_document_get_warnings(sources, corpora, command):
    sources(held_out={"more": 8}, texts=corpora | {"book": ["\n".join(corpora["speeches"])]})
    lossy = Tokenizer.from_file("data/pretrained/gpt2/tokenizer.json")
    lossy.normalizer = normalizers.Lowercase()
    lossy.save("lower.json")
    printed = command("compare code book --tokenizer lower.json")
    assert (
        "lower.json is lossy" in printed
        and "more is too small" in printed
        and "book trains on 1 doc" in printed
    )
    assert "warning" not in command("compare code speeches --on code --tokenizer bytes")


def test_a_source_that_was_built_with_other_settings_is_refused(sources, corpora, command):
    sources()
    lock = "stages: {ingest@code: {cmd: x, params: {params.yaml: {sources.local.code: {path: old}}}}}"
    Path("dvc.lock").write_text(lock)
    with pytest.raises(CorpusmillError, match=r"raw/code is stale.*sources\.local\.code\.path is"):
        command("compare code speeches --on more")


def test_a_benchmark_is_a_target_only_if_it_is_named(sources, command):
    sources(held_out={"more": None, "speeches": 40})
    assert list(command("compare code speeches --tokens 2e4 --json")["targets"]) == ["speeches"]
    assert list(command("compare code speeches --tokens 2e4 --on more --json")["targets"]) == ["more"]
    sources(held_out={"more": None})
    with pytest.raises(CorpusmillError, match="benchmarks apart"):
        command("compare code speeches")


def test_no_candidate_trains_on_scored_text_that_is_no_target(sources, command, corpora):
    """Every other page quotes a line of the benchmark."""
    exam = corpora["more"][:90]
    quoting = [
        f"{text} {exam[n // 2][:200]}" if n % 2 else text for n, text in enumerate(corpora["speeches"])
    ]
    sources(held_out={"exam": None, "code": 40}, texts=corpora | {"exam": exam, "quoting": quoting})
    plain, quoted = command("compare speeches quoting --json")["candidates"]
    assert plain["leaked_share"] < 0.1 < 0.5 < quoted["leaked_share"] < 0.65


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("code", "Name a second source"),
        ("code speches --on more", "Did you mean speeches"),
        ("code code --on more", "named twice"),
        ("code speeches", "no text to score.* `--on "),
        ("code speeches --on more --tokens 1e6", r"--tokens is 1000000, but code has 150\d\d\d tokens"),
        ("code speeches --on short", "short has 0 passages of 13 words"),
        ("code short --on more", r"short has \d+ tokens to train on.*more text"),
        ("code copy --on more", "copy has 0 tokens to train on.* 100% of its text is scored"),
    ],
)
def test_mistakes_say_how_to_mend_them(sources, corpora, command, line, message):
    sources(texts=corpora | {"short": ["Too short."] * 50, "copy": corpora["more"]})
    with pytest.raises(CorpusmillError, match=message):
        command(f"compare {line}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"candidates": ["code"]}, "two sources or more"),
        ({"candidates": ["code", "more"]}, "compare.c.targets"),
    ],
)
def test_wrong_settings_are_refused_before_the_stage_runs(sources, settings, message):
    sources(compare={"c": settings})
    with pytest.raises(CorpusmillError, match=message):
        load_params()
