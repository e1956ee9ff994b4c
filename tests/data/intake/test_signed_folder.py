import io
import os
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from gradward import ArtefactError, ConfigError
from gradward._base.signing import write_pair
from gradward._data.exclusions import read_exclusions
from gradward._data.image_folder import list_image_folder
from gradward._data.intake import signed_folder
from gradward.data import CheckedDataset, KeyedSampler, SignedFolder
from tests.data.pictures import cut, encoded, flipped, grey_png, noise
from tests.data.provenance.trees import Tree, put
from tests.processes import CONTEXT, run_processes

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
FILES = {f"{name}/{n}.jpg": encoded(noise(n + 10 * len(name))) for name in ("cat", "bird") for n in range(6)}


def signed(folder, files):
    tree = Tree.of(folder, files)
    tree.sign()
    return tree


def opened(tree, **options):
    return SignedFolder(tree.root, tree.manifest, tree.public, **options)


@pytest.fixture
def tree(tmp_path):
    return signed(tmp_path, FILES | {"labels.csv": b"a,b", "cat/._0.jpg": b"", ".ipynb_checkpoints/a": b""})


def test_samples_are_those_of_the_usual_loader(tree, caplog):
    listing = list_image_folder(tree.root)
    put(tree.root, {"ant/planted.jpg": FILES["cat/0.jpg"]})
    dataset = opened(tree)
    assert "shift the labels" in caplog.text
    assert (dataset.classes, dataset.targets) == (["bird", "cat"], listing.labels)
    assert [dataset.origin(n) for n in range(len(dataset))] == listing.paths
    for (image, label), path, expected in zip(dataset, listing.paths, listing.labels, strict=True):
        assert (image.tobytes(), label) == (Image.open(io.BytesIO(FILES[path])).tobytes(), expected)


def test_the_manifest_must_be_trusted(tree, tmp_path):
    with pytest.raises(ArtefactError, match="another key"):
        SignedFolder(tree.root, tree.manifest, write_pair(tmp_path / "other")[0])
    with pytest.raises(ConfigError, match="public key"):
        SignedFolder(tree.root, tree.manifest, None)


def test_a_file_is_checked_at_every_read(tree):
    dataset, path = opened(tree), tree.root / "bird/0.jpg"
    dataset[0]
    path.write_bytes(FILES["bird/1.jpg"])
    with pytest.raises(ArtefactError, match=r"bird/0\.jpg: The file is not the one that was signed"):
        dataset[0]
    path.unlink()
    with pytest.raises(ArtefactError, match="not in the folder"):
        dataset[0]
    os.mkfifo(path)
    with pytest.raises(ArtefactError, match="pipe"):
        dataset[0]


def test_the_bytes_that_were_hashed_are_those_decoded(tree, monkeypatch):
    sha256 = signed_folder.hashlib.sha256
    dataset, expected = opened(tree), opened(tree)[0][0].tobytes()

    def swap_meanwhile(data):
        put(tree.root, {"bird/0.jpg": FILES["cat/0.jpg"]})
        return sha256(data)

    monkeypatch.setattr(signed_folder.hashlib, "sha256", swap_meanwhile)
    assert dataset[0][0].tobytes() == expected


def test_any_signed_file_is_read_by_name(tree, monkeypatch):
    dataset = opened(tree)
    monkeypatch.setattr(signed_folder, "_TRUSTED_SIZE", 3)
    assert {name: dataset.read(name) for name in FILES} == FILES
    assert dataset.read(tree.root / "labels.csv") == dataset.read("./labels.csv") == b"a,b"
    put(tree.root, {"new": b"", "labels.csv": b"longer"})
    for name, message in {"new": "not in the manifest", "../key": "not in the", "labels.csv": "SHA"}.items():
        with pytest.raises(ArtefactError, match=message):
            dataset.read(name)


def test_other_kinds_of_file_under_any_spelling(tmp_path):
    files = {"e\u0301.txt": b"mac", "e\u0301\u00e9.txt": b"mixed", b"\xff.txt": b"latin", "a.md": b"no"}
    dataset = opened(signed(tmp_path, files), decode=bytes.decode, extensions=".txt", transform=str.upper)
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == ["MAC", "MIXED", "LATIN"]
    assert list(CheckedDataset(dataset, exclude=["e\u0301.txt", "\udcff.txt"])) == ["MIXED"]
    with pytest.raises(ConfigError, match="give `decode`"):
        CheckedDataset(SignedFolder(dataset.root, tmp_path / "manifest.json", tmp_path / "key.pub"))


def test_exactly_the_broken_images_are_quarantined(tmp_path):
    broken = {
        "cut.jpg": cut(encoded(noise())),
        "empty.jpg": b"",
        "huge.png": grey_png(30000, 30000, zlib.compress(bytes(99))),
        "pixels.png": flipped(encoded(noise(), "PNG"), 200),
    }
    whole = {"cmyk.jpg": encoded(noise().convert("CMYK")), "png.JPEG": encoded(noise().convert("L"), "PNG")}
    tree = signed(tmp_path, broken | whole)
    dataset = CheckedDataset(opened(tree), on_bad="quarantine", max_bad=4)
    assert [image.mode for image in dataset] == ["RGB"] * 6
    assert sorted(dataset.quarantined) == list(broken)
    with pytest.raises(ArtefactError, match="over the limit of 10"):
        opened(tree, max_pixels=10)[0]


# The fork server's workers get the same pickle as spawned ones, and need not import torch again.
@pytest.mark.parametrize("context", ["fork", CONTEXT], ids=["inherited", "pickled"])
def test_loader_workers_share_one_quarantine(tree, tmp_path, context):
    put(tree.root, {"bird/1.jpg": b"planted"})
    log = tmp_path / "run" / "bad.txt"
    dataset = CheckedDataset(opened(tree), transform=np.array, on_bad="quarantine", max_bad=2, log=log)
    loader = DataLoader(dataset, 2, num_workers=2, multiprocessing_context=context, timeout=200)
    assert [images.shape for images, _ in loader] == [(2, 16, 24, 3)] * 6
    assert list(dataset.quarantined) == read_exclusions(log) == ["bird/1.jpg"]
    put(tree.root, {"bird/2.jpg": b"planted", "bird/4.jpg": b"planted"})  # One for each worker.
    batches = iter(loader)
    with pytest.raises(ArtefactError, match="Too many bad samples: 3"):
        list(batches)
    batches._shutdown_workers()  # Left to the collector, each takes five seconds.
    assert len(list(CheckedDataset(opened(tree), exclude=log))) == 9


def test_ranks_stay_in_step_when_all_bad_samples_fall_to_one(tree, tmp_path):
    (exclude := tmp_path / "list").write_text("cat/5.jpg\n")
    kept = CheckedDataset(opened(tree), exclude=exclude)
    afterwards = KeyedSampler(11, 2, 0, key=tree.key)
    planted = [kept.origin(n) for n in afterwards.seen(1, 0, batch_size=2)]
    put(tree.root, dict.fromkeys(planted, b"planted"))
    paths = tree.root, tree.manifest, tree.public, tree.key

    def train(rank):
        folder = SignedFolder(*paths[:3], transform=lambda image: torch.tensor(np.array(image)[0, 0] / 255))
        dataset = CheckedDataset(folder, exclude=exclude, on_bad="quarantine", max_bad=2)
        sampler = KeyedSampler(dataset, key=paths[3])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2).double())
        sizes = []
        for images, labels in DataLoader(
            dataset, 2, sampler=sampler, num_workers=1, multiprocessing_context="fork"
        ):
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            sizes.append(len(labels))
        return sizes, model.module.weight.grad.tolist(), sorted(dataset.quarantined)

    first, second = run_processes(2, train)
    assert first[:2] == second[:2]
    assert first[0] == [2, 2, 2]
    assert second[2] == sorted(planted)


def private_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


def test_a_worker_pays_nothing_for_each_entry(tmp_path):
    """50 MB for a million entries is 50 bytes each. benchmarks/provenance.py runs the million."""
    count, tree = 40_000, signed(tmp_path, {"a/0": b"x"})
    statement = tree.statement()
    digest = statement["subject"][0]["digest"]
    tree.reseal(statement | {"subject": [{"name": f"a/{n}", "digest": digest} for n in range(count)]})
    dataset = CheckedDataset(opened(tree, decode=bytes))

    def growth(_):
        before = private_bytes()
        assert all(map(dataset.origin, range(0, count, 4)))
        return private_bytes() - before, dataset[0]

    loader = DataLoader(
        range(4), num_workers=4, collate_fn=growth, multiprocessing_context="fork", timeout=200
    )
    for grown, sample in list(loader):
        assert (grown < 50 * count, sample) == (True, (b"x", 0))
