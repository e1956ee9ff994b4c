"""Keeps users' text from acting as anything else."""

from gradward._base.text import printable


def clipped(text: str, size: int) -> str:
    """At most `size` bytes of UTF-8, cut between characters."""
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "..."


def cause(error: object) -> str:
    """What the system said of a failure. An exception's own text is left out, as it may quote a URL."""
    said = getattr(error, "verify_message", None) or getattr(error, "strerror", None)
    return printable(said or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__))
