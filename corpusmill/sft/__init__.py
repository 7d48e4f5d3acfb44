"""Store chat sets, which trainers open with `corpusmill.sft.store.open_split`."""
