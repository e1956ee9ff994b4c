"""Where a job is exposed. Nothing that is examined is run or imported.

`walk`, `yaml_nodes`                       finding and reading files that may hold anything
`code`, `launch`, `containers`, `supply`   each reads its kind of file into the one `Survey`
`running`                                  the same facts, from a job that has started
`channel`, `stores`, `keys`, `topology`    what follows from those facts
`suppression`, `report`, `sarif`           what is said
"""

from gradward._deploy.posture.examination import check

__all__ = ["check"]
