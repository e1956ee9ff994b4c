"""Differential privacy (DP-SGD) on each worker: whatever sees a gradient later only post-processes it.

    `loader`       draws Poisson batches, and ends when the `account` has no step left
    `mechanism`    swaps each backward pass's gradient for the clipped, noised one
    `account`      turns steps into epsilon, and writes each to the `ledger` before it is released

Opacus is imported only by `make_private`.
"""
