"""Each check of `verify` can fail, and no damage ends in a traceback."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from corpusmill.audit.verify.run import CHECKS
from tests.audit.damage import DAMAGE, main_file
from tests.audit.small import outcomes, with_status


@pytest.mark.parametrize(
    ("name", "check", "words", "damage"),
    [pytest.param(*case, id=f"{case[0]}-{case[1]}-{case[3].__name__}") for case in DAMAGE],
)
def test_the_check_notices(small, name, check, words, damage):
    damage(name)
    result = outcomes(name)[name, check]
    assert result.status == "failed"
    assert words in result.detail


def test_no_check_lacks_its_damage():
    kinds = {
        (("curated" if name == "raw/clean" else name.split("/")[0]), check) for name, check, *_ in DAMAGE
    }
    assert kinds == {(kind, check) for kind, checks in CHECKS.items() for check in checks}


def test_every_check_passes_before_the_damage(small):
    results = outcomes()
    assert {result.status for result in results.values()} == {"passed"}
    assert {(name, check) for name, check, *_ in DAMAGE} <= set(results)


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
    assert set(failed) == {("quality", "intact"), ("test", "intact"), ("shards/nanogpt", "layout")}
    assert not Path("ran").exists()
