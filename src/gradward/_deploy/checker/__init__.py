"""`gradward check`: finds where a job is exposed, without running or importing anything that it examines.

`pipeline` runs the stages in order. They share one `CheckContext`.

1. `sources` finds the files, and `dispatch` hands each to a reader in `python` or `config`.
2. `running` replaces what the files say about the launch with the facts of a job that has started.
3. `network`, `topology` and `advisories` draw conclusions from the collected facts.
4. `suppression` filters the findings, and `report` formats them.
"""
