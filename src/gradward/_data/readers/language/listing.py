"""Finds the shards or the text files at a path."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors
from gradward._base.text import listed, plural, printable
from gradward._data.image_folder import EXTENSIONS, walk
from gradward._data.readers.array_files import IDX_NAME
from gradward._data.readers.delimited import is_table
from gradward._data.readers.files import HELD_OUT, open_data, suffix_of
from gradward._data.readers.language.records import Fields, to_sample
from gradward._data.readers.language.samples import Sample
from gradward._data.readers.language.shards import FORMATS, Piece, read_piece

_TEXT = {".txt", ".text", ".md", ".rst", ".tex", ".html", ".htm", ".xml", ".py", ".js", ".ts", ".java", ".go"}
_TEXT |= {
    ".c",
    ".h",
    ".cc",
    ".cpp",
    ".hpp",
    ".cs",
    ".rs",
    ".rb",
    ".php",
    ".sh",
    ".sql",
    ".kt",
    ".swift",
    ".scala",
}
HUGGING_FACE_CACHE = re.compile(r"cache-[0-9a-f]+.*\.arrow")
# What tools keep beside the data.
_NO_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|scan|stats|index|meta(data)?|manifest|.*config|tokenizer.*|sizes)\.json"
    rf"|{HUGGING_FACE_CACHE.pattern}|exclude(\.old-\d+)?\.txt|gallery\.html|.*\.idx"
    r"|_(success|(common_)?metadata|(started|committed)_\d+)",
    re.IGNORECASE,
)
_ABOUT = re.compile(r"(readme|licen[sc]e|notice|changelog)\b.*", re.IGNORECASE)
_MAX_ABOUT = 7  # More such files are the data, as in a corpus of notices.
# Any other file that is not read may be a shard, and leaves the tests untested.
_NO_SHARD = re.compile(
    r".*\.(ya?ml|toml|ini|cfg|lock|log|cff|crc|md5|sha\d+(sum)?|sig|pyc|gif|svg|wav|mp[34]|flac|ogg|webm)"
    r"|(md5|sha\d+)sums?",
    re.IGNORECASE,
)
_TRAINING = re.compile(r"(?<![a-z])train", re.IGNORECASE)
_BY_LINES = 1 << 20  # Text files that are usually larger hold a document on each line.


@dataclass(frozen=True)
class Shards:
    """Data files in the order of their names, each with its name from the root and its format."""

    files: list[tuple[Path, str, str]]
    warnings: list[str] = field(default_factory=list)
    skipped: str = ""  # Which data is left out, unless it is a held-out split.


def list_shards(path: Path, tokenizer: str) -> Shards | None:
    """None if the path is no file of records and no folder of those or of texts."""
    with explaining_os_errors(f"Cannot read {printable(path)}"):
        if path.is_dir():
            return _list_folder(path, tokenizer)
        if path.suffix == ".idx" or (not path.exists() and path.with_name(f"{path.name}.idx").exists()):
            path = path.with_name(f"{path.name.removesuffix('.idx')}.bin")
        if not path.is_file():
            return None
        kind = "tokens" if tokenizer else _format(path, tokenizer)
        if suffix_of(path) == ".txt" and not tokenizer:
            kind = "json" if _holds_records(path) else "table" if is_table(path) else "lines"
    return Shards([(path, path.name, kind)]) if kind else None


def _format(path: Path, tokenizer: str) -> str | None:
    kind = FORMATS.get(suffix_of(path))
    return None if suffix_of(path) == ".npy" and not tokenizer else kind


def _sniffed(path: Path) -> str | None:
    """The format of a file whose name does not tell it."""
    with contextlib.suppress(ArtefactError), open_data(path) as file:
        head = file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n")
        return "parquet" if head.startswith(b"PAR1") else "json" if re.match(rb'[\[\s]*{\s*"', head) else None
    return None


def _holds_records(path: Path) -> bool:
    """Whether a .txt is JSON Lines, or a JSON array, of samples."""
    if _sniffed(path) != "json":
        return False
    with contextlib.suppress(ArtefactError, RecursionError):
        first = itertools.islice(read_piece(Piece(str(path), path.name, "json", 0)), 40)
        found = [isinstance(each, dict) and bool(to_sample(each, Fields())) for _, each in first]
        return 2 * sum(found) > len(found)
    return False


def _is_beside_the_data(path: Path) -> bool:
    """A shard may have such a name too, so a JSON file's first record decides."""
    if not _NO_DATA.fullmatch(path.name):
        return False
    if path.suffix.lower() == ".json" and not path.name.startswith("tokenizer"):
        return not _first_sample(path)
    return True


def _is_unknown(name: str) -> bool:
    path = Path(name)
    if name.lower().endswith(EXTENSIONS) or suffix_of(path) in _TEXT or suffix_of(path) in FORMATS:
        return False
    return not (_ABOUT.fullmatch(path.name) or _NO_SHARD.fullmatch(path.name))


def _outweigh_the_images(root: Path, kinds: dict[str, str], images: int) -> bool:
    """Whether the shards are the data: chats about the pictures, or documents beside a logo or two."""
    shards = (name for name, kind in kinds.items() if kind == "json" and "metadata" not in name)
    for name in itertools.islice(shards, 3):
        if (first := _first_sample(root / name)) and (
            (first.prompt and first.answer) or images <= _MAX_ABOUT
        ):
            return True
    others = {kind for name, kind in kinds.items() if "metadata" not in name}
    return images <= _MAX_ABOUT and not others.isdisjoint(("parquet", "arrow", "table"))


def _first_sample(path: Path) -> Sample | None:
    with contextlib.suppress(ArtefactError, RecursionError):
        _, first = next(read_piece(Piece(str(path), path.name, "json", 0)), (0, None))
        return to_sample(first, Fields()) if isinstance(first, dict) else None
    return None


def passed_over(names: Iterable[str]) -> list[str]:
    """A warning that names these files, unless they are known to describe the data, as a README does."""
    others = [
        name for name in names if not any(each.fullmatch(Path(name).name) for each in (_ABOUT, _NO_DATA))
    ]
    return [f"Skipped for their file type: {printable(listed(others, 6))}."] if others else []


def _list_folder(root: Path, tokenizer: str) -> Shards | None:
    entries = sorted(walk(str(root)))
    names = [name for name, what in entries if what == "file" and not _is_beside_the_data(root / name)]
    kinds = {name: kind for name in names if (kind := _format(Path(name), tokenizer))}
    texts = [name for name in names if suffix_of(Path(name)) in _TEXT]
    if len(about := {*filter(_ABOUT.fullmatch, texts)}) <= _MAX_ABOUT:
        texts = [name for name in texts if name not in about]
    plain = [name for name in texts if suffix_of(Path(name)) == ".txt"]
    if all(_holds_records(root / name) for name in plain):  # Among other texts, such a file is a document.
        kinds |= dict.fromkeys(plain, "json")
        texts = [name for name in texts if name not in kinds]
    unknown = [*filter(_is_unknown, names)]
    kinds |= {name: kind for name in unknown if (kind := _sniffed(root / name))}
    images = sum(name.lower().endswith(EXTENSIONS) for name in names)
    arrays = [name for name in names if name.endswith((".npz", ".npy")) or IDX_NAME.search(name)]
    has_many_images = 2 * images >= len(kinds) + len(texts)
    if has_many_images and not _outweigh_the_images(root, kinds, images):
        return None
    if arrays and not kinds and len(texts) < 5 and not tokenizer:
        return None
    if not tokenizer and set(kinds.values()) != {"tokens"}:  # Beside other shards, a .bin is something else.
        kinds = {name: kind for name, kind in kinds.items() if kind != "tokens"}
    if tokenizer:
        kinds = {name: kind for name, kind in kinds.items() if kind == "tokens"}
        if not kinds:
            raise ConfigError(f"{printable(root)} has no .bin or .npy file. Leave out --tokenizer.")
    unread = [*unknown, *(name for name in names if FORMATS.get(suffix_of(Path(name))) == "tokens")]
    unread = [name for name in unread if name not in kinds and (root / name).stat().st_size]
    texts = [name for name in texts if (root / name).stat().st_size]  # An empty file is no sample.
    sizes = sorted((root / name).stat().st_size for name in texts)
    held_out = []
    if not tokenizer and sum(sizes) > sum((root / name).stat().st_size for name in kinds):
        others = list(kinds)
        kinds = dict.fromkeys(texts, "lines" if sizes[len(sizes) // 2] > _BY_LINES else "document")
    else:
        others = [] if tokenizer else texts
        if any(map(_TRAINING.search, kinds)):
            held_out = [name for name in kinds if HELD_OUT.search(name) and not _TRAINING.search(name)]
    others += [] if tokenizer else unread
    others += [name for name, what in entries if what not in ("file", "folder")]
    others += [plural(images, "image")] * (has_many_images and images > _MAX_ABOUT)
    skipped, aside = (
        f"Not scanned: {printable(listed(each, 6))}." if each else "" for each in (others, held_out)
    )
    files = [(root / name, name, kinds[name]) for name in sorted(kinds.keys() - held_out)]
    known = {*kinds, *others, *texts * (not tokenizer)}
    rest = passed_over(name for name in names if name not in known and (root / name).stat().st_size)
    return Shards(files, [*filter(None, (skipped, aside)), *rest], skipped) if files else None
