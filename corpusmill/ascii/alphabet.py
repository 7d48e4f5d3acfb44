"""The characters that folded text is made of, and the marks that folding uses on the way."""

LETTERS = "abcdefghijklmnopqrstuvwxyz"
DIGITS = "0123456789"
PUNCTUATION = ".,!?'\"-():;@#+%=/\\*"
SPACE = " "
NEWLINE = "\n"
ALPHABET = SPACE + NEWLINE + DIGITS + PUNCTUATION + LETTERS

# The table puts a mark on both sides of a number that is not set on the line: `²` is `~2~`.
# A later pass makes the marks a space where two numbers would meet, and removes the rest.
SUPERSCRIPT = "~"
SUBSCRIPT = "{"
WHOLE_NUMBER = "|"  # a fraction or an enclosed number, which never continues its neighbour
MARKS = SUPERSCRIPT + SUBSCRIPT + WHOLE_NUMBER
