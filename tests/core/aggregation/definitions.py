"""Every rule and stage as the manual states it: slow, in float64, and sharing no code with gradward."""

import itertools

import numpy as np
from numpy.linalg import norm


def mean(x, f):
    return x.mean(0)


def median(x, f):
    return np.median(x, 0)


def trimmed_mean(x, f):
    return np.sort(x, 0)[f : len(x) - f].mean(0)


def _nearest_mean(x, centre, count):
    ordered = np.sort(x, 0)
    closest = np.argsort(abs(ordered - centre), 0, kind="stable")[:count]
    return np.take_along_axis(ordered, closest, 0).mean(0)


def meamed(x, f):
    return _nearest_mean(x, median(x, f), len(x) - f)


def phocas(x, f):
    return _nearest_mean(x, trimmed_mean(x, f), len(x) - f)


def _squared_distances(x):
    return np.array([((x - row) ** 2).sum(1) for row in x])


def _by_krum_score(distances, f):
    near = max(1, len(distances) - f - 2)
    others = np.sort(distances)[:, 1:].tolist()
    return sorted(range(len(others)), key=lambda i: (sum(others[i][:near]), others[i][near:]))


def krum(x, f):
    return x[_by_krum_score(_squared_distances(x), f)[0]]


def multi_krum(x, f, m=None):
    return x[_by_krum_score(_squared_distances(x), f)[: m or len(x) - f]].mean(0)


def bulyan(x, f):
    distances, left, picked = _squared_distances(x), list(range(len(x))), []
    while len(picked) < len(x) - 2 * f:
        picked.append(left.pop(_by_krum_score(distances[np.ix_(left, left)], f)[0]))
    return _nearest_mean(x[picked], median(x[picked], f), len(x) - 4 * f)


def monna(x, f, own=0):
    return x[np.argsort(norm(x - x[own], axis=1))[: len(x) - f]].mean(0)


def pull(x, point):
    """The length of the sum of unit vectors from `point` to the rows, less the number of rows at it."""
    lengths = norm(x - point, axis=1)
    away = lengths > 0
    return norm(((x[away] - point) / lengths[away, None]).sum(0)) - np.count_nonzero(~away)


def geometric_median(x, f):
    for row in x:
        if pull(x, row) < -1e-9:
            return row
    here, visited = median(x, f), set()
    for _ in range(50_000):
        visited.add(here.tobytes())
        weights = 1 / np.maximum(norm(x - here, axis=1), 1e-14)
        step = weights @ (x - here) / weights.sum()
        here = here + step
        if pull(x, here) < 1e-11 or here.tobytes() in visited:  # From here it could only go in circles.
            break
    return here


def _shortened(x, radius):
    return np.array([row if norm(row) <= radius else row * (radius / norm(row)) for row in x])


def centered_clipping(x, f, radius=None, previous=None):
    centre = median(x, f) if previous is None else previous
    return centre + clip(x - centre, f, radius).mean(0)


def _subsets(x, f):
    return [x[list(members)] for members in itertools.combinations(range(len(x)), len(x) - f)]


def mda(x, f):
    def size(subset):
        distances = _squared_distances(subset)
        return distances.max(), distances.sum()

    return min(_subsets(x, f), key=size).mean(0)


def smea(x, f):
    return min(_subsets(x, f), key=lambda subset: norm(subset - subset.mean(0), 2)).mean(0)


def caf(x, f):
    weights, rounds = np.ones(len(x)), [(np.inf, x.mean(0))]
    least_weight = len(x) - 2 * f
    while weights.sum() > least_weight:
        shares = weights / weights.sum()
        centre = shares @ x
        _, values, axes = np.linalg.svd((x - centre) * np.sqrt(shares)[:, None], full_matrices=False)
        rounds.append((values[0], centre))
        scores = ((x - centre) @ axes[0]) ** 2
        if not scores.any():
            break
        kept = 1 - scores / scores.max()
        x, weights = x[kept > 1e-9], (weights * kept)[kept > 1e-9]
    return min(rounds, key=lambda entry: entry[0])[1]


def dnc(x, f, columns=10_000, seed=0, step=0):
    d, generator = x.shape[1], np.random.default_rng([seed, step])
    sample = x if columns >= d else x[:, generator.choice(d, columns, replace=False)]
    centred = sample - sample.mean(0)
    axis = np.linalg.svd(centred, full_matrices=False)[2][0]
    return x[np.argsort(abs(centred @ axis))[: len(x) - f]].mean(0)


def _largest_cluster(points):
    reaches = [np.sort(norm(points - point, axis=1))[len(points) // 2] for point in points]
    width = np.median(reaches) * (1 + 1e-9)

    def climb(point):
        while True:
            point, before = points[norm(points - point, axis=1) <= width].mean(0), point
            if np.array_equal(point, before):
                return point

    modes = np.array([climb(point) for point in points])
    top = min(modes, key=lambda mode: (-np.sum(norm(modes - mode, axis=1) <= width), *mode[::-1]))
    return norm(modes - top, axis=1) <= width


def signguard(x, f):
    lengths = norm(x, axis=1)
    ordinary = (0.1 * np.median(lengths) <= lengths) & (lengths <= 3 * np.median(lengths))
    signs = np.array([[np.sum(row > 0), np.sum(row == 0), np.sum(row < 0)] for row in x], dtype=float)
    kept = ordinary & _largest_cluster(signs)
    return clip(x, f)[kept if kept.any() else ordinary].mean(0)


def fltrust(x, f, reference):
    total, trust = np.zeros(x.shape[1]), 0
    for row in x:
        if row @ reference > 0:
            cosine = row @ reference / norm(row) / norm(reference)
            total, trust = total + cosine * row * norm(reference) / norm(row), trust + cosine
    return total / trust if trust else total


def clip(x, f, radius=None):
    return _shortened(x, np.median(norm(x, axis=1)) if radius is None else radius)


def arc(x, f):
    k = 2 * f * (len(x) - f) // len(x)
    return _shortened(x, sorted(norm(x, axis=1), reverse=True)[k])


def nnm(x, f):
    return np.array([x[np.sort(np.argsort(line)[: len(x) - f])].mean(0) for line in _squared_distances(x)])


def bucketing(x, f, s=2, seed=0, step=0):
    shuffled = x[np.argsort(np.random.default_rng([seed, step]).permutation(len(x)))]
    return np.array([shuffled[first : first + s].mean(0) for first in range(0, len(x), s)])


def defined(rule, rows, f, **last_options):
    """The result of a chain such as `clip(radius=2)+median`."""
    x, links = np.asarray(rows, dtype=np.float64), rule.split("+")
    for position, link in enumerate(links, 1):
        name, _, given = link.rstrip(")").partition("(")
        pairs = [item.strip().split("=") for item in given.split(",") if item]
        options = {key: float(value) if key == "radius" else int(value) for key, value in pairs}
        x = globals()[name](x, f, **options, **(last_options if position == len(links) else {}))
    return x
