"""Arrays in files and in memory, datasets, labels and features."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import sparse

from gradward import ArtefactError, ConfigError
from gradward._data.readers import files
from gradward._data.scanner import resizing
from tests.data.scanner.sets import blobs, corrupt, read, sentences, write

IMAGES, LABELS = blobs(40)
IMAGES[0, 0, :2] = 0, 255
COLOUR = np.stack([IMAGES, IMAGES[::-1], 255 - IMAGES], axis=3)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.astype("u1").tobytes()
    )


@pytest.mark.parametrize("expected", [IMAGES[..., None], COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.squeeze(),
        lambda x: x.transpose(0, 3, 1, 2) / 255,
        lambda x: (x / 255 - 0.13) / 0.31,
        lambda x: x.astype(">u2") * 257,
        lambda x: x.reshape(40, -1).astype(np.int64),
        lambda x: x.transpose(0, 3, 1, 2).reshape(40, -1) / 255,
    ],
    ids=["NHWC", "squeezed", "NCHW", "normalised", "16-bit", "flat", "flat by plane"],
)
def test_every_layout_gives_the_same_images(change, expected, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=change(expected), y=LABELS)
    found, samples = read(tmp_path / "a.npz")
    assert found.clean
    assert np.array_equal(samples.images, expected)


@pytest.mark.parametrize("width", [64, 256, 768])
def test_embeddings_and_signals_of_a_square_width_are_not_images(width):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(200, 8)) @ rng.normal(size=(8, width))
    assert [read(x)[0].form for x in (embeddings, rng.normal(size=(200, width)).cumsum(1))] == ["table"] * 2


def test_wild_images_are_reported_and_do_not_dim_the_others():
    x = IMAGES / 255
    x[3, 1, 1], x[4, 1, 1], x[5, 1, 1], x[6] = np.nan, -np.inf, 1e30, IMAGES[6]
    found, samples = read(x, LABELS)
    assert list(corrupt(found)) == [3, 4, 5, 6]
    assert np.array_equal(samples.images[..., 0], np.delete(IMAGES, [3, 4, 5, 6], axis=0))
    assert np.array_equal(samples.labels, np.delete(LABELS, [3, 4, 5, 6]))


def test_images_shrink_to_64_and_further_to_fit_the_memory(monkeypatch):
    assert read(np.zeros((4, 3, 100, 70), np.float32))[1].images.shape == (4, 64, 64, 3)
    monkeypatch.setattr(resizing, "_MAX_BYTES", 4 * 20 * 20)
    assert read(np.zeros((4, 40, 40), np.uint8))[1].images.shape == (4, 20, 20, 1)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["cat", "dog"])[LABELS],
        np.array([b"cat", b"dog"])[LABELS],
        np.eye(2)[LABELS],
        np.eye(2)[LABELS] * 0.9 + 0.05,
        LABELS[:, None] + 7.0,
        2 * LABELS - 1,
        LABELS == 1,
        torch.tensor(LABELS),
    ],
)
def test_every_spelling_of_labels_gives_the_same_classes(labels):
    assert np.array_equal(read(IMAGES, labels)[1].labels, LABELS)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.arange(40) % 25 * 1000, "continuous"),
        (np.linspace(0, 1, 40), "continuous"),
        (np.arange(40), "too many"),
        (np.ones((40, 3)), "several labels"),
    ],
)
def test_what_is_not_a_class_is_said_not_to_be(labels, cause):
    found, samples = read(IMAGES, labels)
    assert samples.labels is None
    assert cause in found.warnings[0]


def test_rare_bad_labels_are_corrupt_and_minus_one_is_no_label():
    found, samples = read(IMAGES, [np.nan, 1.5, -1, *(np.arange(37) % 3)])
    assert list(corrupt(found)) == [0, 1]
    assert samples.labels[:3].tolist() == [-1, 0, 1]


def test_an_archive_is_never_unpickled_or_believed(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = tmp_path / "a.npz"
    np.savez(path, x=np.array([Trap()]))
    with pytest.raises(ArtefactError, match="pickled"):
        read(path)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(files, "_ALWAYS_ALLOWED", 1 << 20)
    for shape, chunks, cause in ((10**6, 10**6), 0, "declares the shape"), ((2, 1 << 20), 2, "zip bomb"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "u1", "fortran_order": False, "shape": shape}
            )
            for _ in range(chunks):
                file.write(bytes(1 << 20))
        with pytest.raises(ArtefactError, match=cause):
            read(path)


def test_archives_that_do_not_fit_are_refused_with_the_cause(tmp_path):
    for arrays, cause in (
        ({"a": IMAGES, "b": LABELS}, "holds a, b"),
        ({"x": IMAGES, "y": LABELS[1:]}, "40 samples"),
    ):
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(ConfigError, match=cause):
            read(tmp_path / "a.npz")
    np.savez(whole := io.BytesIO(), x=IMAGES)
    with pytest.raises(ArtefactError, match="Cannot read"):
        read(write(tmp_path, {"a.npz": whole.getvalue()[:-50]}) / "a.npz")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_finds_its_labels(pack, tmp_path):
    end = "" if pack is bytes else ".gz"
    arrays = {"train-images-idx3": IMAGES, "train-labels-idx1": LABELS}
    arrays |= {"t10k-images-idx3": IMAGES[:8], "t10k-labels-idx1": 1 - LABELS[:8]}
    write(tmp_path, {f"{name}-ubyte{end}": pack(idx(array)) for name, array in arrays.items()})
    found, samples = read(tmp_path)
    assert np.array_equal(samples.images[..., 0], IMAGES)
    assert np.array_equal(samples.labels, LABELS)
    assert found.warnings == (f"Not scanned: t10k-images-idx3-ubyte{end}.",)
    assert read(tmp_path / f"t10k-images-idx3-ubyte{end}")[1].labels.tolist() == [1, 0] * 4
    with pytest.raises(ArtefactError, match="declares the shape"):
        read(write(tmp_path, {"cut": pack(idx(IMAGES)[:-1])}) / "cut")


class Dataset:
    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 40

    def __getitem__(self, at):
        if at == 9:
            raise OSError("image file is truncated")
        return self.sample(at)


def tensor(at):
    return torch.from_numpy(COLOUR[at]).permute(2, 0, 1) / 255


@pytest.mark.parametrize(
    "sample",
    [
        lambda at: (tensor(at), torch.tensor(LABELS[at])),
        lambda at: (Image.fromarray(COLOUR[at]), int(LABELS[at]), "path"),
        lambda at: {"id": at, "mask": torch.ones(12, 12), "pixel_values": tensor(at), "labels": LABELS[at]},
        lambda at: {"image": Image.fromarray(COLOUR[at]).convert("RGBA"), "label": "ab"[at % 2]},
    ],
)
def test_a_dataset_of_any_shape_with_a_sample_that_raises(sample):
    found, samples = read(Dataset(sample))
    assert corrupt(found) == {9: "Loading it raised OSError: image file is truncated."}
    assert np.array_equal(samples.images, np.delete(COLOUR, 9, axis=0))
    assert np.array_equal(samples.labels, np.delete(LABELS, 9))


def test_a_list_of_numpy_numbers_or_with_a_gap_is_a_row_and_no_pair():
    table = np.random.default_rng(0).standard_normal((12, 4), np.float32)
    found, samples = read([*map(list, table), [1.0, None, 2.0, 3.0]])
    assert (list(corrupt(found)), samples.labels) == ([12], None)
    assert np.array_equal(samples.table, table)


def test_texts_in_lists_and_pairs():
    texts, topics = sentences(20)
    for data, labels in (
        (texts, topics),
        ((texts, topics), None),
        (np.array(texts), topics),
        (list(zip(texts, topics, strict=True)), None),
    ):
        found, samples = read(data, labels)
        assert (samples.texts, found.classes) == (texts, 2)


def test_a_model_gets_batches_of_tensors_and_is_left_as_it_was():
    layers = torch.nn.Flatten(), torch.nn.Linear(432, 5), torch.nn.BatchNorm1d(5), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers)
    _, samples = read(Dataset(lambda at: (tensor(at), at % 2)), features=model)
    assert model.training
    assert model[2].num_batches_tracked == 0
    expected = model.eval()(torch.stack([tensor(at) for at in range(40) if at != 9]))
    assert np.allclose(samples.features, expected.detach(), atol=1e-5)


def test_features_stay_with_their_rows():
    x, features = np.arange(200.0).repeat(2).reshape(200, 2), np.arange(200.0)[:, None]
    x[70, 0], features[130] = np.nan, np.inf
    for given in features, lambda batch: features[batch[:, 1].astype(int)]:
        found, samples = read(x, features=given)
        assert list(corrupt(found)) == [70, 130]
        assert np.array_equal(samples.features[:, 0], samples.table[:, 0])


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (iter(IMAGES), {}, "__getitem__"),
        ([np.ones(at + 1) for at in range(9)], {}, "differ in shape"),
        (range(10**9), {}, "in parts"),
        (IMAGES[:0], {}, "no samples"),
        (IMAGES, {"labels": LABELS[1:]}, "39 labels"),
        (IMAGES, {"labels": 3}, "not a single value"),
        (IMAGES, {"label": "y"}, "no named columns"),
        (IMAGES, {"seed": 1.5}, "whole number"),
        (b"data/train", {}, "Cannot scan a bytes"),
        (["cat/1.jpg", "dog/2.PNG"], {}, "Give the folder"),
        (sparse.csr_array(np.eye(9)), {}, "toarray"),
        (IMAGES, {"labels": "class"}, "name of a column"),
        (IMAGES, {"features": np.ones((39, 2))}, "one row for each"),
        (IMAGES, {"features": lambda batch: {"logits": batch}}, "not a dict"),
        (IMAGES, {"features": torch.nn.Linear(12, 2)}, "failed on a torch.uint8 tensor"),
        ([Image.new("L", (9, 9))], {"features": torch.nn.Flatten()}, "failed on a list of Image"),
        (np.ones((9, 3)), {"encoder": "any"}, "images or text"),
    ],
)
def test_a_wrong_call_names_the_cause(data, options, cause):
    with pytest.raises(ConfigError, match=cause):
        read(data, **options)


def test_a_rare_spelling_of_a_class_is_corrupt():
    found, _ = read(IMAGES, ["Café.", "CAFE\u0301", *["café", "C", "C++"] * 6, *["café"] * 20])
    assert (list(corrupt(found)), found.classes) == ([0, 1], 3)
