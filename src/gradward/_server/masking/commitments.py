"""The server's picture of which groups its workers will mask for, so that it deals none that they refuse."""

from collections import Counter
from collections.abc import Collection, Mapping

from gradward._server.masking.dealer import Group, Groups

_LONGEST_STAY = 256


class Commitments:
    def __init__(self, model: str) -> None:
        self._model = model
        self.bound: dict[str, Group] = {}  # Whom each worker has sent a row with, for the present model.
        self._preferred: dict[str, Group] = {}  # The same, for gradients that came again.
        self._stay, self._stay_until = 1, 0

    def note_model(self, model: str, step: int) -> None:
        if model != self._model:
            self._model, self.bound = model, {}
            if step >= self._stay_until:
                self._preferred = {}

    def note_repeats(self, groups: Mapping[str, Group], step: int) -> None:
        """Gradients may repeat for many steps, as after a restart, so each stay is longer than the last."""
        self._preferred, self._stay_until = dict(groups), step + self._stay
        self._stay = min(2 * self._stay, _LONGEST_STAY)

    @property
    def repeating(self) -> bool:
        return bool(self._preferred)

    def members(self, preferred: bool) -> set[str]:
        """Everyone in a group that some worker holds to."""
        return {name for group in self._claims(preferred).values() for name in group}

    def whole_groups(self, available: Collection[str], preferred: bool) -> Groups:
        """Those whose members are all there, and hold to no other. The group that most hold to goes first."""
        claims, chosen, taken = self._claims(preferred), [], set[str]()
        for group, _ in Counter(claims.values()).most_common():
            if all(n in available and n not in taken and claims.get(n, group) == group for n in group):
                chosen.append(group)
                taken.update(group)
        return tuple(sorted(chosen))

    def _claims(self, preferred: bool) -> dict[str, Group]:
        return (self._preferred if preferred else {}) | self.bound
