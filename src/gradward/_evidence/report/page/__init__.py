"""The page itself: markup, styles, pictures and one small script, all in one file."""

from gradward._evidence.report.page.rendering import render

__all__ = ["render"]
