"""Build chat data with assistant-only loss masks: the chat set that has a section and a path of its own.

`build_chat_set` makes each chat's ids and mask (corpusmill/chat/masks.py), then mixes and packs.
"""

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import build_chat_set, chat_encoder, load_scored, open_source, validation_chats


def main() -> None:
    params = load_params()
    settings = present(params.sft, "sft")
    sources = {source: open_source(source) for source in settings.sources}
    encoder = chat_encoder(settings, sources.values())
    scored = load_scored(params)
    validation = validation_chats(settings, sources, params, scored)
    metrics = build_chat_set(settings, sources, encoder, layout.SFT, scored, validation)
    write_metrics(metrics, "sft")


if __name__ == "__main__":
    run_stage(main)
