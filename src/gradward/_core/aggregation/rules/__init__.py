"""The rules and stages, each a pure function of `Rows` and a `Turn`."""
