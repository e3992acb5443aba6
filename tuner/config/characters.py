"""Invisible Unicode characters, which text copied from a web page or a PDF often contains."""

import unicodedata

# Space, line and paragraph separators, format characters and control characters.
INVISIBLE_CATEGORIES = ("Zs", "Zl", "Zp", "Cf", "Cc")


def is_invisible(character: str) -> bool:
    """False for ASCII whitespace, which is part of YAML's syntax."""
    return character not in " \t\r\n" and unicodedata.category(character) in INVISIBLE_CATEGORIES


def find_invisible_padding(text: str) -> str | None:
    """Return the first or the last character of `text`, if it is invisible."""
    return next(filter(is_invisible, text[:1] + text[-1:]), None)


def describe_character(character: str) -> str:
    return f"U+{ord(character):04X} {unicodedata.name(character, 'CONTROL CHARACTER')}"


def escape_invisible_characters(text: str) -> str:
    return "".join(
        f"<{describe_character(character)}>" if is_invisible(character) else character
        for character in text
    )
