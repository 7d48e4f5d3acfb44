"""Each check of `verify` can fail, and no damage ends in a traceback."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from corpusmill.settings.params import load_params
from corpusmill.verify.run import BY_KIND, BY_READER, checks_of
from tests.verify import damage_blended
from tests.verify.damage import DAMAGE, main_file
from tests.verify.small import lock_tokenizer, outcome, outcomes, with_status

CASES = {"small": DAMAGE, "blended": damage_blended.DAMAGE}


@pytest.mark.parametrize(
    ("which", "name", "check", "words", "damage"),
    [
        pytest.param(which, *case, id=f"{case[0]}-{case[1]}-{case[3].__name__}")
        for which, cases in CASES.items()
        for case in cases
    ],
)
def test_the_check_notices(request, which, name, check, words, damage):
    request.getfixturevalue(which)
    damage(name)
    result = outcome(name, check)
    assert result.status == "failed"
    assert words in result.detail


def test_no_check_lacks_its_damage(small_built, blended_built):
    tried = set()
    for which, folder in {"small": small_built, "blended": blended_built}.items():
        outputs = {output.name: output for output in load_params(folder / "params.yaml").outputs()}
        tried |= {checks_of(outputs[name])[check] for name, check, *_ in CASES[which]}
    tables = [*BY_READER.values(), *BY_KIND.values()]
    untried = {title for table in tables for title, check in table.items() if check not in tried}
    assert untried <= {"other_sets", "prompts"}  # these warn, and have tests of their own


@pytest.mark.parametrize("which", CASES)
def test_every_check_passes_before_the_damage(request, which):
    request.getfixturevalue(which)
    results = outcomes()
    assert {key: result.detail for key, result in results.items() if result.status == "failed"} == {}
    if which == "small":
        lock_tokenizer()
        results["tokenizer", "hash"] = outcome("tokenizer", "hash")
    assert {results[name, check].status for name, check, *_ in CASES[which]} == {"passed"}


@pytest.mark.parametrize("content", [b"", b"[]", b"\x93NUMPY\x01\x00\xff\xff junk"])
def test_any_file_replaced_by_junk_is_a_failed_check(small, content):
    for name, patterns in {
        "corpus": ["data/*_tokens.npz", "data/corpus*", "data/origins/corpus*", "metrics/corpus*"],
        "quality": ["data/quality*", "data/origins/quality*", "metrics/quality*"],
        "sft": ["data/sft/*.json", "data/sft/train/*", "metrics/sft*", "data/tokenizer/tokenizer.json"],
        "vocab_bundle": ["data/vocab_bundle/*"],
        "shards/megatron": ["data/shards/megatron/*"],
        "raw/chats": ["data/raw/chats/*"],
    }.items():
        for path in (path for pattern in patterns for path in small.glob(pattern)):
            original = path.read_bytes()
            path.write_bytes(content)
            assert with_status("failed", name), path
            path.write_bytes(original)


class MakesAFolder:
    def __reduce__(self):
        return Path("ran").mkdir, ()


def test_no_pickle_runs(small):
    torch.save(MakesAFolder(), main_file("quality"))
    np.savez(main_file("test"), tokens=np.array([[MakesAFolder()]]))
    Path("data/shards/nanogpt/meta.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    failed = with_status("failed", "quality", "test", "shards/nanogpt")
    assert set(failed) >= {("quality", "intact"), ("test", "intact"), ("shards/nanogpt", "layout")}
    assert not Path("ran").exists()
