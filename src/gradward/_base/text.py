"""Words for messages."""


def printable(value: object) -> str:
    """One line: control characters, direction marks and lone surrogates become escapes."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
