"""Keeps users' text from acting as anything else."""


def plain(value: object) -> str:
    """One printable line: control characters, direction marks and lone surrogates become escapes."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, size: int) -> str:
    """At most `size` bytes of UTF-8, cut between characters."""
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "..."


def cause(error: object) -> str:
    """What the system said of a failure. An exception's own text is left out, as it may quote a URL."""
    said = getattr(error, "verify_message", None) or getattr(error, "strerror", None)
    return plain(said or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__))
