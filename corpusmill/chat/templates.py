"""Define the text of the built-in templates, `chatml` and `tags`, with that of tool calls and reasoning.

Each text is written here twice: in Python, which makes a snapshot's `turns` for training, and in the Jinja
template that is saved beside our own tokenizer for inference. Running the Jinja for both would keep one copy,
but plain turns render a whole table at a time. The tests hold the two to the same ids.
"""

from typing import Any

from corpusmill.chat.chat import ROLES, Message, as_json, as_list
from corpusmill.settings.base import REQUIRED_MARKERS

# What comes before a turn's text (`ROLE` stands for its role), the marker that ends it, and what follows.
TURN_FORMATS = {
    "chatml": ("<|im_start|>ROLE\n", "<|im_end|>", "\n"),
    "tags": ("<|ROLE|>", "<|end|>", ""),
}
# These arguments of some published templates hold what other templates need in the system prompt.
_TOOL_ARGS = ("xml_tools", "python_tools")
SYSTEM_ARGS = ("custom_instructions", *_TOOL_ARGS)

_BODY = r"""
{%- macro add_call(out, call) -%}
    {%- set function = call.get('function') or call -%}
    {%- set arguments = function.get('arguments') or {} -%}
    {%- set arguments = arguments if arguments is string else arguments | tojson -%}
    {%- set gap = '\n' if out.text and not out.text.endswith('\n') else '' -%}
    {%- set body = '{"name": ' + function['name'] | tojson + ', "arguments": ' + arguments + '}' -%}
    {%- set out.text = out.text + gap + '<tool_call>\n' + body + '\n</tool_call>' -%}
{%- endmacro -%}
{%- set aliases = {'developer': 'system', 'function': 'tool'} -%}
{%- set has_system = messages and messages[0]['role'] | lower in ('system', 'developer') -%}
{%- for message in ([{'role': 'system'}] if tools and not has_system else []) + messages | list -%}
    {%- set role = aliases.get(message['role'] | lower, message['role'] | lower) -%}
    {%- if role not in roles -%}
        {{- raise_exception('This tokenizer has no markers for the role ' + role) -}}
    {%- endif -%}
    {%- set out = namespace(text='') -%}
    {%- set content = message.get('content') -%}
    {%- set thought = message.get('reasoning_content') or message.get('reasoning') -%}
    {%- set thought = thought or message.get('thinking') -%}
    {%- if role == 'assistant' and thought -%}
        {%- set out.text = '<think>\n' + thought + '\n</think>\n\n' -%}
    {%- endif -%}
    {%- set content = content | tojson if content is number else content -%}
    {%- if role == 'tool' and content is not none and content is not string -%}
        {%- set parts = [content] if content is mapping else content -%}
        {%- set typed = parts | select('mapping') | selectattr('type', 'defined') | list -%}
        {%- set content = parts if parts and typed == parts else content | tojson -%}
    {%- endif -%}
    {%- for part in ([{'text': content}] if content is string else content or []) -%}
        {%- set value = part.get('text') or part.get('value') or part.get('thinking') or '' -%}
        {%- if part.get('type') in ('reasoning', 'thinking') -%}
            {%- set out.text = out.text + '<think>\n' + value + '\n</think>\n\n' -%}
        {%- elif part.get('type', 'text') in ('text', 'input_text', 'output_text') -%}
            {%- set out.text = out.text + value -%}
        {%- else -%}
            {{- raise_exception('This template takes text and reasoning parts, not ' + part['type']) -}}
        {%- endif -%}
    {%- endfor -%}
    {%- set calls = message.get('tool_calls') or message.get('function_call') or [] -%}
    {%- for call in ([calls] if calls is mapping else calls) -%}
        {{- add_call(out, call) -}}
    {%- endfor -%}
    {%- if loop.first and tools -%}
        {%- set gap = '\n\n' if out.text else '' -%}
        {%- set lines = tools | map('tojson') | join('\n') -%}
        {%- set out.text = out.text + gap + '<tools>\n' + lines + '\n</tools>' -%}
    {%- endif -%}
    {%- set weights = ['weight', 'loss_weight', 'train', 'training'] | select('in', message) -%}
    {%- set weight = namespace(value=none) -%}
    {%- for key in weights if weight.value is none -%}
        {%- set weight.value = message[key] -%}
    {%- endfor -%}
    {%- set weighted = weight.value != 0 and message.get('masked') is not true -%}
    {{- header.replace('ROLE', role) -}}
    {%- if role == 'assistant' and weighted and (out.text or content is not none) -%}
        {%- generation -%}{{- out.text + end -}}{%- endgeneration -%}
    {%- else -%}
        {{- out.text + end -}}
    {%- endif -%}
    {{- between -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- header.replace('ROLE', 'assistant') -}}
{%- endif -%}
"""


def chat_template_for(special_tokens: list[str]) -> str | None:
    """Return the Jinja template for a tokenizer with these special tokens, or None if it lacks markers."""
    if (name := format_for(special_tokens)) is None:
        return None
    roles = [role for role in ROLES if name == "chatml" or f"<|{role}|>" in special_tokens]
    return f"{{%- set header, end, between, roles = {(*TURN_FORMATS[name], roles)!r} -%}}{_BODY}"


def format_for(special_tokens: list[str]) -> str | None:
    """Name the first built-in template whose markers are all among the special tokens."""
    return next((name for name in TURN_FORMATS if set(REQUIRED_MARKERS[name]) <= set(special_tokens)), None)


def with_call(text: str, function: Message) -> str:
    """Append a tool call to a turn's text, on a line of its own."""
    gap = "\n" if text and not text.endswith("\n") else ""
    # Arguments that came as a string stay as they are, because a Jinja template can't parse them.
    name, arguments = as_json(function["name"]), function["arguments"]
    arguments = arguments if isinstance(arguments, str) else as_json(arguments)
    return f'{text}{gap}<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def with_reasoning(text: str, reasoning: str) -> str:
    """Append reasoning to a turn's text."""
    return f"{text}<think>\n{reasoning}\n</think>\n\n"


def with_tools(prompt: str, tools: list[Any]) -> str:
    """Append the tools' definitions to a system prompt."""
    if not tools:
        return prompt
    lines = "\n".join(tool if isinstance(tool, str) else as_json(tool) for tool in tools)
    gap = "\n\n" if prompt else ""
    return f"{prompt}{gap}<tools>\n{lines}\n</tools>"


def with_system_args(prompt: str, template_args: dict[str, Any]) -> str:
    """Append those of `SYSTEM_ARGS` that are given to a system prompt."""
    instructions = str(template_args.get("custom_instructions") or "")
    tools = [tool for name in _TOOL_ARGS for tool in as_list(template_args.get(name) or [])]
    return with_tools("\n\n".join(filter(None, (prompt, instructions))), tools)
