"""Finds Byzantine and faulty workers from summaries of their gradients.

`summaries` reduces each gradient to a few numbers. `geometry`, `sizes`, `directions` and `adam` turn those
into signals, which leave a worker out of a step. `trials` and `bets` are the sequential tests that name one,
and `detector` joins them. `curves` watches the loss.
"""
