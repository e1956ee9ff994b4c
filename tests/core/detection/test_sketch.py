import pytest
import torch

from gradward._core.aggregation.rows import Rows
from gradward._core.detection.sketch import Sketcher


def one_column_of_a_matrix(d):
    return (torch.arange(d) % 1024 == 3).float()


@pytest.mark.parametrize("shape", [torch.ones, one_column_of_a_matrix, lambda d: torch.linspace(-1, 1, d)])
def test_lengths_survive_whatever_the_structure(shape):
    row = shape(300_001)[None]
    ratios = [Sketcher(bytes([key]), 1024)(Rows.of([row])).norm() / row.norm() for key in range(8)]
    assert all(0.7 < ratio < 1.3 for ratio in ratios)


def test_the_sketch_is_linear_and_depends_on_the_key_but_not_on_strides():
    rows = torch.randn(2, 70_001, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rows = torch.cat([rows, rows[:1] - 2 * rows[1:]])
    sketch = Sketcher(b"one", 128)(Rows.of([rows]))
    torch.testing.assert_close(sketch[2], sketch[0] - 2 * sketch[1])
    torch.testing.assert_close(Sketcher(b"one", 128)(Rows.of([rows.T.contiguous().T])), sketch)
    assert torch.cosine_similarity(sketch, Sketcher(b"two", 128)(Rows.of([rows]))).abs().max() < 0.4
