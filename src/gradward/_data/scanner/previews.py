"""What the gallery shows of the data itself: a small picture, a piece of text or a few values."""

import base64
import functools
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradward._base.text import printable
from gradward._data.scanner.collection import Collection
from gradward._data.scanner.findings import Backdoor

_MOST_CHARACTERS = 240
_MOST_VALUES = 6
_MOST_AVERAGED = 2000
_BLUE, _RED = np.array([31, 102, 173]), np.array([179, 38, 30])


@dataclass(frozen=True)
class Preview:
    image: str = ""  # A data URL.
    pieces: Sequence[tuple[str, bool]] = ()  # Text, and whether it is marked.


@dataclass(frozen=True)
class Previews:
    collection: Collection
    columns: Sequence[str]

    @functools.cached_property
    def _index_of(self) -> dict[int | str, int]:
        return {self.collection.names[place]: index for index, place in enumerate(self.collection.places)}

    def of(self, sample: int | str, tokens: Sequence[str] = ()) -> Preview | None:
        samples, index = self.collection.samples, self._index_of.get(sample)
        if samples is None or index is None:
            return None
        if samples.images is not None:
            return Preview(image=_url(samples.images[index]))
        if samples.table is not None:
            return Preview(pieces=[(self._values(samples.table[index], range(_MOST_VALUES), "g"), False)])
        return Preview(pieces=_excerpt((samples.texts or ())[index], tokens))

    def trigger(self, backdoor: Backdoor) -> list[tuple[str, Preview]]:
        """Each with its caption."""
        samples, pattern, shown = self.collection.samples, backdoor.pattern, []
        if backdoor.tokens:
            words = [piece for token in backdoor.tokens[:12] for piece in ((cut(token), True), (" ", False))]
            shown.append(("The words that they share", Preview(pieces=words)))
        if samples is not None and samples.images is not None:
            if pattern is not None:
                shown.append(
                    ("What they share: red is brighter, blue darker", Preview(_url(_signed(pattern))))
                )
            members = [self._index_of[sample] for sample in backdoor.samples[:_MOST_AVERAGED]]
            shown.append(("Their mean", Preview(_url(samples.images[members].mean(axis=0).astype(np.uint8)))))
        elif samples is not None and samples.table is not None and pattern is not None:
            spread = samples.table[:: 1 + len(samples) // _MOST_AVERAGED].std(axis=0, dtype=np.float64)
            telling = np.argsort(-np.abs(pattern) / (spread + 1e-30))[:_MOST_VALUES].tolist()
            values = self._values(pattern, [at for at in telling if pattern[at]], "+.3g")
            shown.append(("What is added to them, the largest first", Preview(pieces=[(values, True)])))
        return shown

    def _values(self, row: NDArray[np.float32], wanted: Sequence[int], style: str) -> str:
        names = self.columns if len(self.columns) == len(row) else range(len(row))
        return ", ".join(f"{cut(names[at], 24)}: {row[at]:{style}}" for at in wanted if at < len(row))


def cut(value: object, most: int = 60) -> str:
    text = printable(str(value)[: most + 1])
    return text if len(text) <= most else f"{text[:most]}…"


def _excerpt(text: str, tokens: Sequence[str]) -> list[tuple[str, bool]]:
    """The part around the first of the tokens, or else the beginning."""
    words = sorted(filter(None, tokens), key=len, reverse=True)
    edges = (
        r"(?<!\w)" * word[0].isalnum() + re.escape(word) + r"(?!\w)" * word[-1].isalnum() for word in words
    )
    wanted = re.compile(f"({'|'.join(edges) or '(?!)'})", re.IGNORECASE)
    first = wanted.search(text)
    start = max(0, first.start() - _MOST_CHARACTERS // 2) if first else 0
    part = "…" * (start > 0) + text[start : start + _MOST_CHARACTERS]
    part += "…" * (start + _MOST_CHARACTERS < len(text))
    return [(printable(piece), at % 2 == 1) for at, piece in enumerate(wanted.split(part)) if piece]


def _signed(pattern: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Of each pixel, the channel that changes most."""
    pattern = np.nan_to_num(np.atleast_3d(pattern))
    change = np.take_along_axis(pattern, np.abs(pattern).argmax(axis=2, keepdims=True), axis=2)
    strength = np.abs(change) / (np.abs(change).max() or 1)
    return np.asarray(255 + strength * (np.where(change > 0, _RED, _BLUE) - 255), np.uint8)


def _url(pixels: NDArray[np.uint8]) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
