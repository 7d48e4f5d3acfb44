"""Read chats in any layout, render them with a template, and make their loss masks.

chat.py              the stored form of a chat
documents.py         that form to a `Document` and back, for users' code
layouts.py           a row to a chat, with messages.py, questions.py, dataset_layouts.py and exports.py
marks.py             weights and labels
prompts.py           prompts that are rendered already
cleaning.py          which answers are targets
rendering.py         chats to text, with the built-in templates
published.py         the same with a tokenizer's own template, with forms.py, jinja.py and answers.py
encoder.py           text to ids
masks.py             ids to loss masks
roles.py             chats among other documents, with no mask
"""
