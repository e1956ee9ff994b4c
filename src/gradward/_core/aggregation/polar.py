"""Rows as lengths and directions from a centre, which stays exact however far away some rows are."""

import numpy as np
import torch

from gradward._core.aggregation.kernels.block import Block, Mixing
from gradward._core.aggregation.rows import Rows
from gradward._core.aggregation.squares import Squares
from gradward._core.arrays import Floats, to_device


class Polar:
    def __init__(self, rows: Rows, centre: torch.Tensor, angles: bool = False) -> None:
        """`angles` says that `cosines` will be called, so that one pass may serve for the lengths too."""
        self._centre = centre
        self._rows = rows.around(centre)
        self._products = self._rows.measure("products") if angles and rows.dtype != torch.float64 else None
        if self._products is None:
            self.squares = self._rows.norms()
        else:
            self.squares = Squares(np.diagonal(self._products), np.zeros(rows.n, dtype=np.int64))
        self._roots = np.sqrt(self.squares.value)
        self._rescaled = bool(self.squares.shift[self._roots > 0].any())

    def cosines(self) -> Floats:
        """Between the directions of each pair of rows; zero for a row that is at the centre."""
        if (products := self._products) is None:
            products = self._rows.summed(
                lambda _, block: self._rows.kernels.measure(self._in_range(block), "products"),
                (self._rows.n, self._rows.n),
                copied=self._rescaled,
            )
        inverse = self._per_length(np.ones(self._rows.n))
        return products * inverse * inverse[:, None]

    def cosines_to(self, direction: torch.Tensor) -> Floats:
        """Between each row's direction and a vector of length one."""

        def product(columns: slice, block: Block) -> torch.Tensor:
            return self._deviations(block) @ direction[columns]

        return self._per_length(self._rows.summed(product, (self._rows.n,)))

    def move(self, steps: Floats, unit: int) -> torch.Tensor:
        """The centre, moved `steps[i] * 2 ** unit` in the direction of each row i."""
        weights = self._per_length(steps)
        largest = torch.finfo(self._rows.dtype).max
        if not self._rescaled and abs(unit) < 400:
            return self._rows.weighted_sum(np.ldexp(weights, unit)).clamp_(-largest, largest)
        out, mix = self._rows.empty_vector(), self._rows.kernels.mixer(Mixing(weights[None], np.ones(1)))
        for columns, block in self._rows.pieces(copied=True):
            way, centre = out.new_empty((1, block.width), dtype=torch.float64), self._centre[columns]
            mix(Block.whole(self._deviations(block)), way)
            moved = centre + way[0] * 2.0**unit
            # The way from one end of float64 to the other is longer than float64 can hold.
            in_halves = (centre / 2 + way[0] * 2.0 ** (unit - 1)) * 2
            out[columns] = torch.where(moved.isfinite(), moved, in_halves).clamp_(-largest, largest)
        return out

    def _per_length(self, values: Floats) -> Floats:
        ratios: Floats = np.divide(values, self._roots, out=np.zeros(len(values)), where=self._roots > 0)
        return ratios

    def _in_range(self, block: Block) -> Block:
        return Block.whole(self._deviations(block)) if self._rescaled else block

    def _deviations(self, block: Block) -> torch.Tensor:
        """Each row less the centre, scaled as it was when its length was measured."""
        rows = block.picked().double()
        centre = rows.new_zeros(()) if block.origin is None else block.origin
        if not self._rescaled:
            return rows - centre
        factors = to_device(np.ldexp(1.0, -self.squares.shift), rows.device)[:, None]
        down, up = factors.clamp(max=1), factors.clamp(min=1)
        return (rows * down).sub_(centre * down).mul_(up)
