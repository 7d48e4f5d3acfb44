# Your chats, cleaned together, with loss on the answers only. Every budget here fits any number of chats.
# The settings in comments keep a benchmark out, select the best chats and add a DPO set.
# corpusmill's docs/guides/chats.md walks through them.

sources:
  local:
    demo: {path: data/demo/chats.jsonl}
    # benchmark: {path: test.jsonl}
  curated:
    chats:
      source: [demo]
      # decontaminate: benchmark
      dedup: exact                  # `near` also drops near copies, such as a pair with a known chosen answer
      # Each of these is `drop` or `keep`. Of a pair, they judge the chosen answer.
      refusals: drop                # keep them if your chats teach when to refuse, as safety and tool sets do
      other_assistants: drop        # answers that name another assistant as their author
      looping_answers: drop
      unfinished_answers: drop
      # min_answer_chars: 10        # off, since `Yes` and `63` can be right answers
  # selected:
  #   best: {source: chats, by: answer_fit, model: OWNER/NAME, count: 1000}

tokenizer:
  source: chats
  vocab_size: auto                  # 8192, or what the text can fill; or a number

sft:
  sources: {chats: 1.0}             # name: weight. With the selection, `best` takes the place of `chats`
  tokenizer: data/tokenizer
  block_size: 2048
  validation_fraction: 0.02
  calls: as_text                    # keeps chats with tools, if the template has no form for them
  reasoning: as_text

# chat_sets:
#   pairs:                          # the rows that have a chosen and a rejected answer
#     kind: dpo
#     sources: {chats: 1.0}
#     tokenizer: data/tokenizer
#     block_size: 2048
#     calls: as_text
#     reasoning: as_text
