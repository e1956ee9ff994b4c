"""Where a score's own tail ends. What lies beyond is an outlier, and often nothing does."""

import numpy as np

from gradward._data.screening.quality.spaces import Floats

_TAIL = 30
_MOST_OUTSIDE = 0.08  # More samples than this, however far off, are a part of the data.
_FALSE_ALARMS = 0.03  # Beyond the fence of an exponential tail. Most tails are shorter.


def reach(scores: Floats, tries: int = 1) -> Floats:
    """Each score on a scale where the tail starts at 0 and the fence is at 1.

    An exponential tail is fitted to the highest scores that are taken as ordinary, and those that this tail
    makes likely are taken in, until there are no more. So a long tail moves the fence out, and a group beyond
    a gap does not. `tries` is how many such fences the caller puts up, each a chance of a false alarm.
    """
    middle = np.median(scores)
    upper = np.sort(scores[scores > middle]).astype(np.float64)
    if len(upper) < 8:
        return np.zeros(len(scores), np.float32)
    tail = min(_TAIL, len(upper) // 2)
    inside = len(upper) - max(2, int(2 * _MOST_OUTSIDE * len(upper)))
    # Without a floor, scores that tie or have a bound would get a fence right at their end.
    least = 0.25 * (upper[len(upper) // 2] - middle)
    while True:
        start = upper[inside - tail - 1]
        scale = max(upper[inside - tail : inside].mean() - start, least)
        before, inside = inside, int(np.searchsorted(upper, start + scale * np.log(2 * tail), "right"))
        if inside <= before:
            break
    # This tends to log(tail / false alarms), and allows for the error of a scale fitted to few scores.
    scales = tail * ((tail * tries / _FALSE_ALARMS) ** (1 / tail) - 1)
    return np.asarray(np.clip((scores - start) / (scales * scale), -1e6, 1e6), np.float32)
