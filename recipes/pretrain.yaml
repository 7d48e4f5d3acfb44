# Your text as a tokenizer and shards for nanoGPT. Every budget here fits any amount of text.

sources:
  local:
    text:
      path: data/demo/speeches.jsonl
      section_chars: 8000           # cuts longer text files, between paragraphs or top-level definitions
      shuffle: {seed: 42, buffer: 30000}

# The validation part. Nothing trains on these documents or their near copies.
held_out: {text: auto}              # a twentieth of the text, up to 200 documents; or a number

tokenizer:
  source: text
  vocab_size: auto                  # 8192, or what the text can fill; or a number

shards:
  pretrain:
    source: text
    tokenizer: data/tokenizer
    format: nanogpt                 # or llmc, megatron, nanochat
