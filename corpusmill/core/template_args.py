"""What neither a row nor a setting may pass to a chat template."""

# `apply_chat_template` sets these itself, or takes them as options of its own.
RESERVED_ARGS = frozenset(
    {"messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"}
    | {"return_assistant_tokens_mask", "sanitize_control_tokens", "raise_exception", "strftime_now", "self"}
)
