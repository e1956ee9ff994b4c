import numpy as np
import pytest
import torch

from gradward import ConfigError
from gradward._sim import datasets
from gradward._sim.datasets import load_dataset


def test_digits_are_unit_range_images_with_integer_labels():
    data = load_dataset("digits")
    assert (data.train_x.shape, data.test_x.shape) == ((1343, 1, 8, 8), (454, 1, 8, 8))
    assert (data.train_x.dtype, data.train_y.dtype) == (torch.float32, torch.int64)
    assert (data.train_x.min(), data.train_x.max()) == (0, 1)
    assert data.train_y.unique().tolist() == list(range(data.classes))


def test_the_digits_split_is_stratified_disjoint_and_fixed():
    data = load_dataset("digits")
    share = data.test_y.bincount() / (data.test_y.bincount() + data.train_y.bincount())
    assert ((share - 0.25).abs() < 0.01).all()
    assert torch.cdist(data.test_x.flatten(1).double(), data.train_x.flatten(1).double()).min() > 0.01
    assert torch.equal(data.test_x, load_dataset("digits").test_x)


def test_fashion_mnist_is_scaled_and_given_a_channel(monkeypatch):
    images, labels = np.array([[[0, 51], [255, 0]]], np.uint8), np.array([9], np.uint8)
    monkeypatch.setattr(datasets, "read_fashion_mnist", lambda _: [images, labels, 255 - images, labels - 1])
    data = load_dataset("fashion-mnist")
    torch.testing.assert_close(data.train_x, torch.tensor([[[[0, 0.2], [1, 0]]]]))
    torch.testing.assert_close(data.test_x, 1 - data.train_x)
    torch.testing.assert_close((data.train_y, data.test_y), (torch.tensor([9]), torch.tensor([8])))


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(ConfigError, match="Did you mean 'fashion-mnist'"):
        load_dataset("fashion_mnist")


def test_a_folder_for_digits_is_refused_rather_than_ignored(tmp_path):
    with pytest.raises(ConfigError, match="not read from a folder"):
        load_dataset("digits", tmp_path)
