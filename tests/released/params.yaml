sources:
  hub: {}
  local:
    tales: {path: inputs/tales.jsonl, shuffle: {seed: 7, buffer: 20}}
    chats: {path: inputs/chats.jsonl}
    tasks: {path: inputs/tasks.json}
    exam: {path: inputs/exam.txt}
    notes: {path: inputs/notes, include: ["**/*.md", "**/*.py"]}
    rows: {path: inputs/rows}
    table: {path: inputs/table.csv, text_field: body}
  curated:
    clean: {source: tales, dedup: near, decontaminate: exam, min_chars: 20, mask_emails: true}
pretrained:
  gpt2: {repo: openai-community/gpt2, revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e}
tokenizer: {source: tales, vocab_size: 400}
vocab_bundle: {source: tales, vocab_size: 120}
windows: {source: tales, tokenizer: data/tokenizer, seq_len: 48}
holdout: {test_rows: 8, train_rows: 12}
corpus: {rows: 50, test_split: data/test_tokens.npz}
communication:
  sources: {chats: 2, clean: 1}
  tokenizer: data/tokenizer
quality:
  base: data/communication_corpus.pt
  sources: {notes: 3, table: 1, rows: 2}
  tokenizer: data/tokenizer
sft:
  sources: {chats: 1.0, tasks: 0.5}
  tokenizer: data/tokenizer
  block_size: 128
  validation_fraction: 0.2
shards:
  nanogpt: {source: clean, tokenizer: data/vocab_bundle, validation_tokens: 800}
  llmc: {source: tales, tokenizer: data/pretrained/gpt2, format: llmc, shard_tokens: 3000, validation_tokens: 800}
  megatron: {source: tales, tokenizer: data/tokenizer, format: megatron, validation_tokens: 800, train_tokens: 4000}
probe:
  tiny: {artifact: data/corpus_300k.npz, tokenizer: data/tokenizer, source: rows, scored_bytes: 300, seeds: 2,
         steps: 2, batch_size: 2, context: 16, width: 16, layers: 1}
