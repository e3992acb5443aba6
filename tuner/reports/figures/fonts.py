"""Fonts for users' names, so that a figure never shows a placeholder box for a character."""

import functools

from matplotlib import font_manager

DEFAULT_FAMILY = "DejaVu Sans"
# Matplotlib's font of placeholder boxes, which claims every character.
PLACEHOLDER_FAMILY_PREFIX = "Last Resort"


def find_font_families(text: str) -> list[str]:
    """Return the default family, then the fallbacks that `text` needs."""
    families = [DEFAULT_FAMILY, *map(_find_family, text)]
    return [family for family in dict.fromkeys(families) if family]


def list_missing_characters(text: str) -> list[str]:
    return [character for character in dict.fromkeys(text) if not _find_family(character)]


def escape_missing_characters(text: str) -> str:
    """Replace each character that no installed font has by its code point."""
    return "".join(each if _find_family(each) else f"[U+{ord(each):04X}]" for each in text)


@functools.cache
def _find_family(character: str) -> str | None:
    if character.isascii():
        return DEFAULT_FAMILY
    regular_families = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == 400
    }
    for family in [DEFAULT_FAMILY, *sorted(regular_families)]:
        if family.startswith(PLACEHOLDER_FAMILY_PREFIX):
            continue
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        if font_manager.get_font(path).get_char_index(ord(character)):
            return family
    return None
