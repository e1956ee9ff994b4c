"""Finds invisible, control and direction characters, which make a text read otherwise than it is stored.

Some are ordinary spelling in their own script, or part of an emoji. Those pass where they belong.
"""

import functools
import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

_KINDS = {
    "a sign of a wrong encoding": "\ud800-\udfff\ufffd\ufffe\uffff",
    "a control character": "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f",
    "a direction character": "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069",
    "an invisible character": (
        "\u00ad\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200d\u2028\u2029\u2060-\u2065\u206a-\u206f"
        "\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
        "\U000e0000-\U000e0fff"
    ),
}
_SUSPECT = re.compile(f"[{''.join(_KINDS.values())}]")
_JOINING = "\u0600-\u0dff\u1800-\u18af\ufb50-\ufdff\ufe70-\ufefc"  # Arabic to Sinhala, and Mongolian.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
_EMOJI = "\u00a9\u00ae\u203c\u2049\u2122-\u2bff\u3030\u303d\u3297\u3299\U0001f000-\U0001faff"
_IDEOGRAPHS = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_LEGITIMATE = re.compile(
    f"(?<=[{_JOINING}])[\u200c\u200d]"
    f"|(?<=[{_UNSPACED}])[\u200b-\u200d]"
    f"|(?<=[{_EMOJI}\ufe0f])\u200d(?=[{_EMOJI}])"
    f"|(?<=[{_EMOJI}])[\ufe0e\ufe0f]"
    "|(?<=[0-9#*])\ufe0f(?=\u20e3)"
    f"|(?<=[{_IDEOGRAPHS}])[\ufe00-\ufe02\U000e0100-\U000e011f]"
    "|(?<=[\u1820-\u18aa])[\u180b-\u180f]"
    # The flags of England, Scotland and Wales.
    "|(?<=\U0001f3f4)\U000e0067\U000e0062[\U000e0061-\U000e007a]{3}\U000e007f"
)
_MARKS = "\u061c\u200e\u200f"
_RIGHT_TO_LEFT = re.compile("[\u05d0-\u05f2\u0620-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")

SOFT_HYPHEN = "\u00ad"
# What editors, converters and crawlers leave in documents. A few of them hide nothing.
_LITTER = "\x0b\x0c\u200b\u200c\u200d\u200e\u200f\u2028\u2029\u2060\ufe0e\ufe0f\ufeff\ufffd" + "".join(
    map(chr, range(0x80, 0xA0))
)
_LITTER_RUN = re.compile("[\u200b-\u200f\u2060\ufe0e\ufe0f\ufeff]{4}")


@functools.cache
def suspect_code_points() -> NDArray[np.bool_]:
    """For each code point, whether `hidden_character` might object to it."""
    table = np.zeros(0x110000, bool)
    for low, high in re.findall("(.)(?:-(.))?", "".join(_KINDS.values()), re.DOTALL):
        table[ord(low) : ord(high or low) + 1] = True
    return table


def harmless_in_document(text: str) -> str:
    """The characters that are only litter in this document. A run of them could spell a message."""
    few = sum(map(text.count, _LITTER)) <= max(8, len(text) / 50) and not _LITTER_RUN.search(text)
    return SOFT_HYPHEN + _LITTER * few


def hidden_character(text: str, allow: str = "") -> str | None:
    """Describes the first such character, as in "has a control character, ...". None if there is none."""
    at, right_to_left = 0, None
    while found := _SUSPECT.search(text, at):
        character, at = found[0], found.end()
        if character in allow:
            continue
        if at_home := _LEGITIMATE.match(text, found.start()):
            at = at_home.end()
            continue
        if character in _MARKS:
            if right_to_left is None:
                right_to_left = bool(_RIGHT_TO_LEFT.search(text))
            if right_to_left:
                continue
        kind = next(kind for kind, members in _KINDS.items() if re.match(f"[{members}]", character))
        name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
        return f"has {kind}, {name}, at position {found.start()}"
    return None
