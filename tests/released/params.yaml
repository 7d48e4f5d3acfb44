sources:
  local:
    tales: {path: inputs/tales.jsonl, shuffle: {seed: 7, buffer: 20}}
    chats: {path: inputs/chats.jsonl}
    tasks: {path: inputs/tasks.json}
    exam: {path: inputs/exam.txt}
    notes: {path: inputs/notes, include: ["**/*.md", "**/*.py"]}
    rows: {path: inputs/rows, columns: [score]}
    table: {path: inputs/table.csv, text_field: body}
    pairs: {path: inputs/pairs.jsonl}
    votes: {path: inputs/votes.jsonl}
  curated:
    clean: {source: tales, dedup: near, decontaminate: exam, min_chars: 20, mask_emails: true}
  custom:
    renamed: {source: clean, script: rename.py, options: {old: miller, new: cooper}}
  selected:
    best: {source: clean, like: chats, keep: 0.5}
  mixed:
    blend: {sources: {renamed: 3, chats: 1}, tokenizer: data/tokenizer, tokens: 5000}
held_out: {clean: 6}
tokenizer: {source: tales, vocab_size: 400}
vocab_bundle: {source: tales, vocab_size: 120}
windows: {source: tales, seq_len: 48}
holdout: {test_rows: 8, train_rows: 12}
corpus: {rows: 40}
communication:
  sources: {chats: 2, clean: 1}
quality:
  sources: {notes: 3, table: 1, rows: 2}
sft:
  sources: {chats: 1.0, tasks: 0.5}
  block_size: 256
  validation_fraction: 0.2
chat_sets:
  liked: {kind: dpo, sources: {pairs: 1}, block_size: 128, validation_fraction: 0.2}
  voted: {kind: kto, sources: {votes: 1}, block_size: 128, validation_fraction: 0.2}
shards:
  nanogpt: {source: best, tokenizer: data/vocab_bundle, validation_tokens: 800}
  llmc: {source: blend, format: llmc, shard_tokens: 3000}
  megatron: {source: tales, format: megatron, validation_tokens: 800, train_tokens: 4000}
  nanochat: {source: clean, format: nanochat, shard_tokens: 4000}
compare:
  cleaning: {candidates: [tales, clean], tokens: 4000}
probe:
  tiny: {artifact: data/corpus_300k.npz, tokenizer: data/tokenizer, source: exam, scored_bytes: 100, seeds: 2,
         steps: 2, batch_size: 2, context: 16, width: 16, layers: 1}
user: {word: beekeeper}
