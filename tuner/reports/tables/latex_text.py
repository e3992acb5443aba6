"""Any text as LaTeX that pdfLaTeX compiles, and an upper estimate of its typeset width."""

import functools
import re
import unicodedata
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import LoadFlags

# From U+03B1, and from U+0391 (U+03A2 is unassigned). TeX has no command for a Greek letter that
# has the shape of a Latin one.
GREEK_LOWERCASE = (
    r"\alpha \beta \gamma \delta \varepsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi o "
    r"\pi \rho \varsigma \sigma \tau \upsilon \varphi \chi \psi \omega"
)
GREEK_UPPERCASE = (
    r"A B \Gamma \Delta E Z H \Theta I K \Lambda M N \Xi O \Pi P {} \Sigma T \Upsilon \Phi X \Psi "
    r"\Omega"
)
MATH_SYMBOLS = {
    **{chr(0x3B1 + index): name for index, name in enumerate(GREEK_LOWERCASE.split())},
    **{chr(0x391 + i): rf"\mathrm{{{name}}}" for i, name in enumerate(GREEK_UPPERCASE.split())},
    **{"±": r"\pm", "†": r"^\dagger", "‡": r"^\ddagger", "*": "^*", "≈": r"\approx"},
    **{"≤": r"\leq", "≥": r"\geq", "↑": r"\uparrow", "↓": r"\downarrow", "→": r"\rightarrow"},
    **{"ℓ": r"\ell", "−": "-", "×": r"\times", "µ": r"\mu", "°": r"^\circ"},
    **{"₁": "_1", "₂": "_2", "²": "^2"},
}
TEXT_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"…": r"\dots{}", "–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''"},
    **{"ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}", "\xa0": "~"},
    **{"ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}", "ı": r"\i{}"},
}
# Each combining mark's accent command in LaTeX's default font encoding.
TEXT_ACCENTS = {
    **{"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0306": "u"},
    **{"\u0307": ".", "\u0308": '"', "\u030a": "r", "\u030b": "H", "\u030c": "v", "\u0327": "c"},
}
MATH_ACCENTS = {"\u0301": "acute", "\u0308": "ddot"}
UNICODE_ENGINE_TEST = r"\ifdefined\Umathcode"
# A word wider than this, in em, may break after punctuation, and a wider fragment anywhere.
MAX_UNBROKEN_WIDTH = 12
BREAK_PATTERN = re.compile(r"(?<=[/_=,])|(?<=[.-])(?=[^\W\d])")
# Widths are in em. Computer Modern is wider than Times, and this much wider at 8 than at 10 pt.
SMALL_FONT_SCALE = 1.07
SPACE_WIDTH, SYMBOL_WIDTH, ELLIPSIS_WIDTH, CODE_POINT_WIDTH = 0.334, 0.78, 1.34, 5.4


def escape_latex(text: str) -> str:
    words = [
        r"\allowbreak{}".join(map(_escape_fragment, split_word(word))) for word in text.split(" ")
    ]
    return " ".join(words)


def split_word(word: str) -> list[str]:
    """Return the fragments between which a line may break."""
    word = unicodedata.normalize("NFC", word)
    if measure_text(word) <= MAX_UNBROKEN_WIDTH:
        return [word]
    fragments: list[str] = []
    for fragment in filter(None, BREAK_PATTERN.split(word)):
        if measure_text(fragment) > MAX_UNBROKEN_WIDTH:
            fragments.extend(fragment)
        else:
            fragments.append(fragment)
    return fragments


@functools.lru_cache(maxsize=4096)
def measure_text(text: str) -> float:
    """Return the width of one line, in em."""
    return SMALL_FONT_SCALE * sum(map(_measure_character, unicodedata.normalize("NFC", text)))


def measure_longest_fragment(text: str) -> float:
    fragments = [fragment for word in text.split(" ") for fragment in split_word(word)]
    return max(map(measure_text, fragments))


def count_lines(text: str, width: float) -> int:
    """Return the number of lines of `text` when wrapped greedily at `width` em."""
    line_count, position = 1, 0.0
    for word in text.split(" "):
        for fragment_width in map(measure_text, split_word(word)):
            if position and position + fragment_width > width:
                line_count, position = line_count + 1, 0.0
            position += fragment_width
        position += measure_text(" ")
    return line_count


@functools.cache
def _measure_character(character: str) -> float:
    if character == " ":
        return SPACE_WIDTH
    if character in "…—→":
        return ELLIPSIS_WIDTH
    if UNICODE_ENGINE_TEST in _escape_character(character):
        return CODE_POINT_WIDTH
    if character in "*†‡":
        return SYMBOL_WIDTH * 0.6
    if not character.isascii() or character in TEXT_SYMBOLS or not character.isprintable():
        return SYMBOL_WIDTH if character.lower() == character else 1.0
    font = font_manager.get_font(Path(matplotlib.get_data_path(), "fonts/ttf/cmr10.ttf"))
    return font.load_char(ord(character), LoadFlags.NO_SCALE).horiAdvance / font.units_per_EM


def _escape_fragment(fragment: str) -> str:
    return "".join(map(_escape_character, fragment))


def _escape_character(character: str) -> str:
    if character in TEXT_SYMBOLS:
        return TEXT_SYMBOLS[character]
    if character in MATH_SYMBOLS:
        return f"${MATH_SYMBOLS[character]}$"
    if character.isascii():
        return character
    decomposed = unicodedata.normalize("NFD", character)
    base, mark = decomposed[0], decomposed[1:]
    if base.isascii() and base.isalpha() and mark in TEXT_ACCENTS:
        return rf"\{TEXT_ACCENTS[mark]}{{{base}}}"
    if base in MATH_SYMBOLS and mark in MATH_ACCENTS:
        return rf"$\{MATH_ACCENTS[mark]}{{{MATH_SYMBOLS[base]}}}$"
    return rf"{{{UNICODE_ENGINE_TEST} {character}\else[U+{ord(character):04X}]\fi}}"
