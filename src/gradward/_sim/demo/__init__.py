"""Real processes train three times over: clean, under attack, and under attack with the guard.

    the command      `preflight` checks a `plan`; `supervisor` starts the launcher and reads `messages`
    `launcher`       torch's elastic agent, in a session of its own, tied to the command by `lifeline`
    `worker` (x n)   an ordinary training loop; on some ranks an `attacker` replaces the gradient

This file imports nothing, so that the launcher holds its lifeline before it waits for torch to load.
"""
