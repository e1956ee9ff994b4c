"""Made-up gradients: a shared signal that wanders, and each worker's own noise."""

import torch


def stream(n, steps, d=600, seed=0, signal=0.5):
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randn(d, generator=generator)
    for _ in range(steps):
        truth = 0.8 * truth + 0.6 * torch.randn(d, generator=generator)
        yield signal * truth + torch.randn(n, d, generator=generator)


def play(guard, rows_by_step, tamper=None):
    """Each step's rows, after `tamper(step, rows)` has changed them in place, and its result."""
    played = []
    for step, rows in enumerate(rows_by_step):
        if tamper:
            tamper(step, rows)
        played.append((rows, guard.step(rows)))
    return played


def kinds_of_event(played):
    return [event.kind for _, result in played for event in result.events]


def scaling(*workers, factor=-100.0, start=0):
    def tamper(step, rows):
        if step >= start:
            rows[list(workers)] *= factor

    return tamper
