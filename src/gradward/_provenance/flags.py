"""Flags for `os.open`. Each is 0 on a system that lacks it, and with it what it guards against."""

import os

BINARY: int = getattr(os, "O_BINARY", 0)
NO_WAITING: int = getattr(os, "O_NONBLOCK", 0)  # For a pipe's other end.
NO_LINKS: int = getattr(os, "O_NOFOLLOW", 0)
READ: int = os.O_RDONLY | BINARY | NO_WAITING | getattr(os, "O_NOCTTY", 0)
