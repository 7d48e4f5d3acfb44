import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.params import parse_params


@pytest.mark.parametrize("count", ["0", "0.1", "all"])
def test_a_wrong_count_to_hold_out_gets_one_plain_message(count):
    with pytest.raises(CorpusmillError, match=r"^params.yaml: held_out.web is .*, or null for all of them.$"):
        parse_params(f"sources: {{local: {{web: {{path: web}}}}}}\nheld_out: {{web: {count}}}")


def test_conditions_apply_in_order_of_name():
    params = parse_params("sources: {local: {web: {path: web, where: {stars: 5, language: en}}}}")
    assert list(params.sources.local["web"].where) == ["language", "stars"]
