"""Check that the tokenizers this project trains will suit the stages that name them."""

from collections.abc import Iterator
from pathlib import Path

from corpusmill.core.markers import REQUIRED_MARKERS, USUAL_NAMES
from corpusmill.project import layout
from corpusmill.project.settings.params import Params

_UINT16_IDS = 1 << 16


def unfit_tokenizers(params: Params) -> Iterator[str]:
    trained = [
        key for key, path in params.tokenizers().items() if Path(path).is_relative_to(layout.TOKENIZER)
    ]
    special, size = params.tokenizer.special_tokens, params.tokenizer.vocab_size
    for key in trained:
        section = key.partition(".")[0]
        usable = USUAL_NAMES["eos"] + (USUAL_NAMES["bos"] if section == "windows" else ())
        if section not in ("sft", "probe") and not set(usable) & set(special):
            yield f"{key} needs an end-of-text token, but tokenizer.special_tokens has none. Add `<|eos|>`."
    for name, shards in params.shards.items():
        if f"shards.{name}.tokenizer" in trained and shards.format != "megatron" and size > _UINT16_IDS:
            yield (
                f"shards.{name}.format is {shards.format}, whose ids end at 65535, but tokenizer.vocab_size "
                f"is {size}. Use megatron, or a smaller tokenizer."
            )
    if Path(params.sft.tokenizer).is_relative_to(layout.VOCAB_BUNDLE):
        yield "sft.tokenizer is the vocab bundle, which has no markers for turns. Set it to data/tokenizer."
    if "sft.tokenizer" in trained:
        # The trained tokenizer's own template is whichever of the two it has the markers for.
        template = params.sft.template
        options = [markers for name, markers in REQUIRED_MARKERS.items() if template in (name, "tokenizer")]
        if missing := min(
            ([name for name in markers if name not in special] for markers in options), key=len
        ):
            yield (
                f"sft.template is {template}, but tokenizer.special_tokens lacks the markers "
                f"{', '.join(missing)}. Add them, or choose another template."
            )
