"""The Byzantine-robust rules and the stages before them, each a pure function of `Rows` and a `RuleContext`.

There are n rows, one for each worker, and at most f of them are bad. Names such as `alie` are attacks.
"""
