"""The names of special tokens that both the tokenizers and the check of params.yaml know."""

# Tried in order when no configuration names the token.
USUAL_NAMES = {
    "bos": ("<|bos|>", "<bos>", "<s>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]", "[BOS]"),
    "eos": ("<|eos|>", "<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[SEP]", "[EOS]"),
    "pad": ("<|pad|>", "<pad>", "[PAD]"),
}

# A `tags` tokenizer needs <|system|> and <|tool|> only for chats that have such turns.
REQUIRED_MARKERS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "tags": ("<|user|>", "<|assistant|>", "<|end|>"),
}
