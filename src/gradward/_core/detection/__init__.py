"""Detects Byzantine workers by comparing each one's gradients with the others' and with its own history.

Each step, `geometry` measures the gradients, `signals` scores the workers, and `detector` turns the scores
into weights and, when they persist, into accusations. `history` is what it keeps between steps. `curves` is
separate: it watches the loss and the validation metric.
"""
