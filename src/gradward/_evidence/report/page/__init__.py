"""The page itself: markup, styles, pictures and one small script, all in one file."""
