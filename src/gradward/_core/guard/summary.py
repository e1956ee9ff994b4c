"""Whether the guard is on, and what it leaves uncovered."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradward._base.text import listed
from gradward._core.aggregation.rule import rule_uses
from gradward._core.guard import budgets
from gradward._core.guard.engine import Engine

_MODES = {
    "local": "on, in this process",
    "collective": "on, in collective mode",
    "verified": "on, in verified collective mode",
    "server": "on, in server mode",
    "flower": "on, behind a Flower strategy",
    "watch": "ONLY WATCHING: bad gradients still count",
    "off": "OFF: nothing is checked",
}


class Summary(dict[str, Any]):
    """Plain values, fit for JSON, that print as a few lines of text."""

    def __str__(self) -> str:
        away = [f"{each['host']!r} ({each['device']})" for each in self["named_elsewhere"]]
        lines = [
            f"gradward is {_MODES[self['mode']]}. Rule {self['rule']}, {self['n']} workers.",
            f"Tolerance left: {self['tolerance_left']} of {self['tolerance']} bad workers.",
            f"Named: {listed([repr(worker) for worker in self['named']]) or 'nobody'}."
            + (f" Named in an earlier run, and not in this one: {listed(away)}." if away else ""),
        ]
        if left_out := sorted(self["left_out"], key=lambda each: -each["steps"]):
            counts = [f"worker {each['worker']!r} in {each['steps']}" for each in left_out]
            lines.append(f"Left out, of {self['steps']} steps: {listed(counts)}.")
        if replay := self.get("replay"):
            lines.append(
                f"Replay audits: {100 * replay['share']:g}% of gradients, to within "
                f"{100 * replay['tolerance']:g}%. Audited so far: {replay.get('audited', 0)}."
            )
        if vote := self.get("redundancy"):
            lines.append(
                f"Voting: groups of {vote['size']} or more. The rule runs over {vote['groups']} of them."
            )
        if masked := self.get("secure_groups"):
            lines.append(
                f"Secure aggregation: groups of {masked['size']} or more. The rule runs over "
                f"{masked['groups']} of them."
            )
        if claims := self.get("privacy"):
            lines.append(budgets.describe_claims(claims))
        if "optimizer_steps" in self:
            lines.append(
                f"Protected: {self['protected_steps']} of {self['optimizer_steps']} optimizer steps."
            )
        if self["run_dir"]:
            lines.append(f"Audit log: in {self['run_dir']}.")
        return "\n".join([*lines, "Not covered:", *(f"- {gap}" for gap in self["not_covered"])])


def summarise(
    engine: Engine, run_dir: Path | None, mode: str, gaps: Sequence[str], **more: object
) -> Summary:
    """`gaps` is what the host leaves uncovered, and `more` are its own entries."""
    settings, roster = engine.settings, engine.roster
    if mode != "off" and settings.action == "watch":
        mode = "watch"
    unbounded, n = [], settings.planned or engine.n
    if mode in ("off", "watch"):
        unbounded = ["Every gradient: the update is the plain mean."]
    elif n < 3:
        unbounded = ["Every gradient: fewer than 3 workers have no majority."]
    elif settings.rule.name == "mean" or rule_uses(settings.rule, "dnc"):
        unbounded = [f"Finite gradients, until their sender is named: {settings.rule.name} bounds nothing."]
    tolerance = 0 if unbounded else settings.tolerance
    undetected, checks = "a bias smaller than normal gradient noise", {} if mode == "off" else settings.checks
    if "replay" in checks:
        undetected = "a bias within the replays' tolerance or not yet audited"
    if "redundancy" in checks and mode != "watch" and n >= 3:  # The vote holds under any rule.
        unbounded, tolerance = [], settings.tolerance
        undetected = "a small bias that a group's majority shares"
        if not checks["redundancy"]["bad_groups"]:
            unbounded = ["A group with a bad majority: the rule cannot bound one among these groups."]
    if more.get("privacy"):
        gaps = [*gaps, budgets.GAP]
    return Summary(
        mode=mode,
        rule=settings.rule.name,
        action=settings.action,
        n=n,
        tolerance=tolerance,
        tolerance_left=max(tolerance - len(roster.verdicts), 0),
        named=[verdict.worker for verdict in roster.verdicts.values()],
        left_out=[
            {"worker": worker, "steps": int(steps)}
            for worker, steps in zip(roster.workers, engine.tally.left_out, strict=True)
            if steps
        ],
        named_elsewhere=[
            seat._asdict()
            for seat, (verdict, _) in roster.named_elsewhere.items()
            if roster.heir(seat, verdict) is None
        ],
        steps=engine.steps,
        run_dir=run_dir and str(run_dir),
        **{name: dict(terms) for name, terms in checks.items()},
        **more,
        not_covered=[*unbounded, *gaps, f"Poison in most workers' data, and {undetected}."],
    )
