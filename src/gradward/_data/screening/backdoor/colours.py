"""The search for colour filters, in images' tones without their shapes."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from gradward._data.screening.backdoor.embedding import MIN_GROUP, Embedding, Groups
from gradward._data.screening.backdoor.evidence import Candidate
from gradward._data.screening.linalg import Floats, Images, blocks, sample_indices

_QUANTILES = (0, 0.02, 0.25, 0.5, 0.75, 0.98, 1)
_BANDS = 4  # Of brightness.
_ANCHORS, _ROUNDS = 200, 8


def colour_profiles(images: Images) -> Floats:
    """Each channel's range, and the mean and the spread of hue among an image's dark to bright pixels."""
    step, parts = 1 + images.shape[1] * images.shape[2] // 1500, []
    for block in blocks(len(images), 512):
        pixels = images[block].reshape(len(images[block]), -1, 3)[:, ::step].astype(np.float32)
        red, green, blue = pixels.transpose(2, 0, 1)
        hues = np.stack([red - green, (red + green) / 2 - blue], axis=1)
        hues = np.take_along_axis(hues, np.argsort(red + green + blue, axis=1)[:, None], axis=2)
        bands = np.array_split(hues, min(_BANDS, hues.shape[2]), axis=2)
        places = np.rint(np.multiply(_QUANTILES, pixels.shape[1] - 1)).astype(int)
        ranges = np.sort(np.concatenate([pixels.transpose(0, 2, 1), hues], axis=1), axis=2)[..., places]
        spreads = [np.log1p(band.std(axis=2)) for band in bands]
        centred = pixels - pixels.mean(axis=1, keepdims=True)
        spreads.append(
            np.log1p(np.linalg.eigvalsh(centred.transpose(0, 2, 1) @ centred).clip(0) / pixels.shape[1])
        )
        parts.append(
            np.hstack([ranges.reshape(len(pixels), -1), *(band.mean(axis=2) for band in bands), *spreads])
        )
    return np.concatenate(parts, dtype=np.float32)


def in_grey(images: Images) -> Images:
    return np.concatenate(
        [images[block].mean(axis=3, keepdims=True).astype(np.uint8) for block in blocks(len(images), 512)]
    )


def regression_basis(profiles: Floats, rng: Generator) -> Floats:
    """Rows whose products are the weights of a kernel ridge regression on the standardised `profiles`."""
    anchors = profiles[sample_indices(len(profiles), _ANCHORS, rng)]
    apart = (profiles**2).sum(axis=1)[:, None] - 2 * profiles @ anchors.T + (anchors**2).sum(axis=1)
    features = np.hstack([profiles, 3 * np.exp(-2 * apart / (np.median(apart[:2000]) + 1e-6))])
    features -= features.mean(axis=0)
    power, rotation = np.linalg.eigh((features.T @ features).astype(np.float64))
    return np.asarray(features @ (rotation / np.sqrt(power.clip(0) + 1)).astype(np.float32))


def search_colours(basis: Floats, embedding: Embedding, groups: Groups) -> Iterator[Candidate]:
    """Learns which tones go with each class's samples that look like another class, and refines that group.

    No sample's score depends on whether it is itself counted as a member.
    """
    leverage = np.einsum("ij,ij->i", basis, basis).clip(max=0.9)
    for label, group in groups.items():
        if label is None or len(group) < 2 * MIN_GROUP:
            continue
        wanted = np.zeros(len(basis), np.float32)
        wanted[group] = embedding.disagreement[group] ** 4
        for _ in range(_ROUNDS):
            scores = (basis @ (wanted[group] @ basis[group]) - leverage * wanted) / (1 - leverage)
            own = scores[group].clip(0)
            level = float(wanted[group] @ own**2 / (wanted[group] @ own + 1e-12))
            wanted[group] = own > level / 2
        if level > 0 and wanted.sum() >= MIN_GROUP:
            centre = float(np.median(scores))
            # A class may well have colours of its own, so only the labels are evidence.
            yield Candidate(
                label, (scores - centre) / max(level - centre, 1e-6), conclusive=False, final=True
            )
