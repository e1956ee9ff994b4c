"""What a job's size means once the rule runs over groups, and what cannot go with masks."""

from gradward._base.errors import ConfigError
from gradward._base.text import plural
from gradward._core.aggregation.rule import Rule, max_tolerance
from gradward._server.protocol.job_spec import JobSpec, tolerance_and_quorum

_NEEDS = {
    "replay": "an audit compares one worker's gradient with its replay",
    "[weights]": "a weight applies to one worker's gradient",
    "guard.momentum": "it averages one worker's gradients",
}


def incompatible(setting: str) -> ConfigError:
    return ConfigError(
        f"secure_groups cannot go with {setting}: {_NEEDS[setting]}, and masks leave the server only the "
        "sums of groups. Drop one of the two."
    )


def group_limits(rule: Rule, planned: int, size: int, quorum: int | None) -> tuple[int, int]:
    """f and the quorum, both in groups. Unless the operator sets either, one lost worker never stalls it."""
    if planned < size:
        raise ConfigError(f"Groups of {size} need {size} workers or more, and there are {planned}.")
    try:
        f, needed = tolerance_and_quorum(rule, planned // size, quorum)
    except ConfigError as error:
        raise ConfigError(
            f"{planned} workers make {plural(planned // size, 'group')} of {size}, and the rule takes each "
            f"group for one worker. {error}"
        ) from None
    if quorum is None and rule.f is None:
        # Two groups withstand no more than one does, so then one is enough.
        needed = min(needed, max((planned - 1) // size if planned >= 3 * size else 1, rule.needs(0)))
        f = max_tolerance(rule, needed)
    return f, needed


def masking_gaps(spec: JobSpec, holds_ca: bool) -> list[str]:
    """For the summary."""
    size, groups = spec.group_size, spec.planned // spec.group_size
    found = [
        f"The sum of each group of {size} or more: the server sees it, and one gradient if the rest of that "
        "group collude with it."
    ]
    if holds_ca:
        found.append(
            "Privacy from a hostile server: with tls.authority it can make up a worker's whole group."
        )
    if spec.quorum < 3:
        found.append(
            f"A bad gradient in a step with fewer than 3 complete groups. There are {groups}, and a step "
            f"needs {spec.quorum}."
        )
    return found
