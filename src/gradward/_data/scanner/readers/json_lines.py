"""JSON Lines: one object a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.text import printable
from gradward._data.scanner.readers.lines import LONGEST, TOO_LONG, check_size, encoding_of, lines_of
from gradward._data.scanner.source import Source, Wishes
from gradward._data.scanner.table import Keys, Row, Table, survey
from gradward._data.scanner.tabular import from_table


def read_json_lines(path: Path, wishes: Wishes) -> Source:
    check_size(path, quoted=False)
    encoding, keys = encoding_of(path), Keys()

    def rows() -> Iterator[Row]:
        for at, line in enumerate(lines_of(path, encoding), 1):
            if line == TOO_LONG:
                yield Row([], f"It is over {LONGEST >> 20} MiB long.", at)
            elif line := line.lstrip("\ufeff").strip():  # Files that were joined have a mark each.
                yield _row(line, keys)._replace(line=at)

    count, glance = survey(rows())
    if count and 2 * sum(bool(row.problem) for row in glance) > len(glance):
        raise ConfigError(
            f"{printable(path)} is not JSON Lines, which has one object on each line. "
            "A JSON array can be converted with: jq -c '.[]'"
        )
    return from_table(Table(keys.names(), count, glance, rows), wishes)


def _row(line: str, keys: Keys) -> Row:
    try:
        record: Any = json.loads(line)
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            return Row([], "It is not a JSON object.")
        return Row(keys.cells(record))
    except json.JSONDecodeError as error:
        return Row(
            [], f"It is not JSON: {error.msg.removesuffix(' at').lower()} at character {error.pos + 1}."
        )
    except (ValueError, RecursionError):
        return Row([], "It is nested too deeply, or holds a number with too many digits.")
