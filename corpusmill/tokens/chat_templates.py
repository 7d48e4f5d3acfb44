"""The Jinja chat template saved beside our own tokenizer, so that inference sees what training saw.

It writes tools and reasoning as `sources/chats.py` and `sources/messages.py` do: change them together.
"""

from corpusmill.core.markers import REQUIRED_MARKERS
from corpusmill.core.turns import ROLES

# What comes before a turn's text (`ROLE` stands for its role), the marker that ends it, and what follows.
TURN_FORMATS = {
    "chatml": ("<|im_start|>ROLE\n", "<|im_end|>", "\n"),
    "tags": ("<|ROLE|>", "<|end|>", ""),
}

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


def format_for(special_tokens: list[str]) -> str | None:
    """`chatml` if its markers are among the special tokens, else `tags` if those are, else None."""
    return next((name for name in TURN_FORMATS if set(REQUIRED_MARKERS[name]) <= set(special_tokens)), None)


def chat_template_for(special_tokens: list[str]) -> str | None:
    if (name := format_for(special_tokens)) is None:
        return None
    roles = [role for role in ROLES if name == "chatml" or f"<|{role}|>" in special_tokens]
    return f"{{%- set header, end, between, roles = {(*TURN_FORMATS[name], roles)!r} -%}}{_BODY}"
