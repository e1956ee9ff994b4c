"""A guard's summary, with what its topology withstands."""

from gradward._core.guard.summary import Summary
from gradward._distributed.modes.topology.tolerance import in_words


class TopologySummary(Summary):
    def __str__(self) -> str:
        first, _, rest = super().__str__().partition("\n")
        return "\n".join([first, in_words(self), rest])
