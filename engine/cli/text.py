"""Printing text that comes from the user's files."""


def printable(text: str) -> str:
    """`text` on one line, with what a terminal would act on, or could not encode, spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
