"""`gradward demo`: real processes train three times: clean, under attack, and under attack with the guard.

    the command      `preflight` checks a `plan`; `supervisor` starts the launcher and reads `messages`
    `launcher`       torch's elastic `agent`, in a session of its own, which exits when the command does
    `worker` (x n)   an ordinary training loop; on some ranks an `attacker` replaces the gradient

This file imports nothing, so that the launcher watches for the command's exit while torch is loading.
"""
