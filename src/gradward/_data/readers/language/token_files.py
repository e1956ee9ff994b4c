"""Reads tokenised corpora: Megatron's `.bin` with its `.idx`, and flat files of token ids."""

import functools
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.text import printable
from gradward._data.readers.files import unreadable

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct(
    "<9sQBQQ"
)  # The magic, the version, the ids' type, and counts of sequences and documents.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[SEP]")  # noqa: RUF001
_STRETCH = 1 << 18
_MAX_DOCUMENT = 1 << 15  # A flat file is also cut at each multiple of this that has no end of text before it.

_Ids = NDArray[np.integer[Any]]


@functools.cache
def load_tokenizer(name: str) -> Any:
    """A Hugging Face tokenizer, by its name, its folder or its file. No code of the model's is run."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise ConfigError("Token files need an extra: pip install 'gradward[tokens]'") from None
    path = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
    try:
        return Tokenizer.from_file(str(path)) if path.is_file() else Tokenizer.from_pretrained(name)
    except Exception as error:  # The hub and tokenizers share no base class.
        cause = printable(" ".join(str(error).split())[:200]).rstrip(".")
        raise ConfigError(
            f"Cannot load the tokenizer {printable(name)}: {cause}. Give a Hugging Face model's name, "
            "such as openai-community/gpt2, or a tokenizer.json."
        ) from None


def token_count(path: Path, tokenizer: str) -> int:
    return len(_open(path, tokenizer)[0])


def _open(path: Path, tokenizer: str) -> tuple[_Ids, _Ids | None]:
    """The file's ids, and where its documents start if an index says so."""
    if not tokenizer:
        raise ConfigError(f"{printable(path)} holds token ids. Name their tokenizer with --tokenizer NAME.")
    try:
        if path.suffix == ".npy":
            if (ids := np.load(path, mmap_mode="r")).dtype.kind not in "iu":
                raise ValueError("its values are not integers")
            return ids.reshape(-1), np.arange(len(ids)) * ids.shape[1] if ids.ndim == 2 else None
        if (index := path.with_suffix(".idx")).exists():
            return _open_indexed(path, index)
        head = np.fromfile(path, "<u4", 4096)
        if len(head) and int(head[0]) in _LLM_C:
            return np.memmap(path, _LLM_C[int(head[0])], "r", _LLM_C_HEADER), None
        # Two ids of 16 bits, read as one of 32, are far beyond any vocabulary.
        wide = len(head) and head.max() < 2 * load_tokenizer(tokenizer).get_vocab_size()
        return np.memmap(path, "<u4" if wide else "<u2", "r"), None
    except ConfigError:
        raise
    except (OSError, ValueError, EOFError, IndexError, struct.error) as error:
        raise unreadable(path, error) from None


def _open_indexed(path: Path, index: Path) -> tuple[_Ids, _Ids]:
    with index.open("rb") as file:
        magic, version, code, sequences, documents = _HEADER.unpack(file.read(_HEADER.size))
    if magic != _MAGIC or version != 1 or code not in _TYPES:
        raise ValueError(f"{index.name} is not a Megatron index of version 1")
    ids = np.memmap(path, _TYPES[code], "r")
    sizes = np.memmap(index, "<i4", "r", _HEADER.size, sequences)
    offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * sequences, sequences)
    firsts = np.memmap(index, "<i8", "r", _HEADER.size + 12 * sequences, documents)
    if offsets[-1] // ids.itemsize + sizes[-1] != len(ids):
        raise ValueError(f"its length is not the one that {index.name} gives")
    return ids, offsets[firsts[firsts < sequences]] // ids.itemsize


def decode_documents(path: Path, name: str, start: int, end: int | None) -> Iterator[str]:
    """The documents that start from token `start` up to `end`."""
    (ids, starts), tokenizer = _open(path, name), load_tokenizer(name)
    size, stops = (
        tokenizer.get_vocab_size(),
        [at for word in _ENDS if (at := tokenizer.token_to_id(word)) is not None],
    )
    end = len(ids) if end is None else end
    for first in range(start, end, _STRETCH):
        last = min(first + _STRETCH, end)
        if starts is None:
            cuts = _flat_cuts(ids, stops[:1], first, last)
        else:
            low, high = np.searchsorted(starts, [first, last])
            cuts = [*starts[low : high + 1].tolist(), len(ids)][: high - low + 1]
        if len(cuts) > 1 and not 0 <= ids[cuts[0] : cuts[-1]].min() <= ids[cuts[0] : cuts[-1]].max() < size:
            raise ArtefactError(
                f"{printable(path)} has ids that {printable(name)}, with {size:,} tokens, lacks. "
                "Give --tokenizer the one that wrote it."
            )
        yield from tokenizer.decode_batch([ids[low:high].tolist() for low, high in itertools.pairwise(cuts)])


def _flat_cuts(ids: _Ids, stops: list[int], first: int, last: int) -> list[int]:
    """The starts of documents from `first` up to `last`, and the next one."""
    low, high = max(0, first - _MAX_DOCUMENT), min(len(ids), last + 2 * _MAX_DOCUMENT)
    starts = low + 1 + np.flatnonzero(np.isin(ids[low:high], stops))
    starts = starts[starts > 1]  # Some tools put the mark before each document.
    grid = np.arange(-(-first // _MAX_DOCUMENT) * _MAX_DOCUMENT, high, _MAX_DOCUMENT)
    forced = grid[
        np.searchsorted(starts, grid, "right") == np.searchsorted(starts, grid - _MAX_DOCUMENT, "right")
    ]
    cuts = np.unique(np.concatenate([starts, forced, [len(ids)]]))
    return list(cuts[np.searchsorted(cuts, first) : np.searchsorted(cuts, last) + 1].tolist())
