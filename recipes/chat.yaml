# Your chats with loss on the answers only. Every budget here fits any number of chats.
# To fine-tune a published model, replace `tokenizer` by `pretrained: {model: {repo: OWNER/NAME}}`,
# set sft.tokenizer to data/pretrained/model, and run `corpusmill build`.

sources:
  local:
    chats:
      path: data/demo/chats.jsonl

tokenizer:
  source: chats
  vocab_size: auto                  # 8192, or what the text can fill; or a number

sft:
  sources: {chats: 1.0}             # name: weight
  tokenizer: data/tokenizer
  template: auto                    # the tokenizer's own; or chatml, tags
  block_size: 2048
  validation_fraction: 0.02
  split_by: prompt                  # so that no prompt is in both splits
