"""Build one set of chats: for supervised training, or of preferences for DPO or KTO.

`build_chat_set` makes each chat's ids and mask (corpusmill/chat/masks.py), then mixes and packs.
"""

from corpusmill.stage import load_params, run_stage, write_metrics
from corpusmill.steps import (
    CHAT_SETS,
    build_chat_set,
    chat_encoder,
    load_scored,
    open_source,
    validation_chats,
)


def main(name: str) -> None:
    params = load_params()
    settings = params.chat_sets[name]
    sources = {source: open_source(source) for source in settings.sources}
    encoder = chat_encoder(settings, sources.values())
    scored = load_scored(params)
    validation = validation_chats(settings, sources, params, scored)
    metrics = build_chat_set(settings, sources, encoder, CHAT_SETS / name, scored, validation)
    write_metrics(metrics, "chat_sets", name)


if __name__ == "__main__":
    run_stage(main)
