"""What a tree adds to a guard's saved state: the named groups, and the evidence in this rank's groups."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from gradward._base.errors import ArtefactError
from gradward._core.guard import state
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.roster import Seat, plain
from gradward._distributed.modes.topology.group_aggregator import GroupAggregator, QuietRoster
from gradward._distributed.modes.topology.tree_aggregator import TreeAggregator

VERSION = 1


def save(engine: TreeAggregator) -> dict[str, Any]:
    return {
        "version": VERSION,
        "named": tuple([list(members), plain(verdict)] for members, verdict in engine.groups_named.items()),
        "councils": tuple(
            {"children": _children(council), "state": state.save(council)} for council in engine.councils
        ),
    }


def restore(engine: TreeAggregator, whole: Mapping[str, Any]) -> None:
    """Fill in a copy that `state.restored` has made. Groups that the state does not know start afresh."""
    saved = whole.get("tree", {"version": VERSION, "named": (), "councils": ()})
    try:
        if saved["version"] != VERSION:
            raise ArtefactError(
                f"This state's groups have format version {saved['version']!r}, and this gradward reads "
                f"version {VERSION}. Upgrade gradward."
            )
        seats = engine.roster.seats or ()
        before = [Seat(*seat) for seat in whole["seats"] or ()]
        # Blame follows the machines, which a restart may have given other ranks.
        groups = {frozenset(seats[at] for at in group.members): group for group in engine.root.walk()}
        engine.groups_named = {}
        for members, verdict in saved["named"]:
            if (group := groups.get(frozenset(before[at] for at in members))) is not None:
                label = group.label(engine.settings.workers)
                engine.groups_named[group.members] = replace(state.verdict_of(verdict), worker=label)
        known = {each["children"]: each["state"] for each in saved["councils"] if tuple(before) == seats}
        engine.councils = [_council(engine, each, known.get(_children(each))) for each in engine.councils]
    except ArtefactError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ArtefactError(f"The guard's state is damaged ({error!r}). Load another checkpoint.") from error


def _children(council: GroupAggregator) -> str:
    return repr([council.group.level, *(list(child.members) for child in council.group.children)])


def _council(
    engine: TreeAggregator, old: GroupAggregator, saved: Mapping[str, Any] | None
) -> GroupAggregator:
    if saved is None:
        return GroupAggregator(old.group, engine.settings, engine.parameters, engine.shard)
    # The verdicts are the job's, and reach the council with the next step.
    bare = {**saved, **Monitor().state(), "verdicts": (), "proven": []}
    council = cast(GroupAggregator, state.restored(old, bare)[0])
    council.roster = QuietRoster(old.roster.workers)
    return council
