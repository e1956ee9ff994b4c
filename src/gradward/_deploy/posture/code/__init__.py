"""Python, read as syntax trees."""
