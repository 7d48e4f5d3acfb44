"""Chats: their layouts in files, their templates and their loss masks."""
