"""A curve's level and noise at one time scale. Here, as in the whole package, higher is worse."""

from dataclasses import dataclass

from gradward._core.detection.curves.record import Record

# The learning rate counts as raised once it is this many times the one that a level was learnt at.
RAISED = 1.1


@dataclass
class Lane(Record):
    """`noise` and `tail` count setbacks only, because fast learning would otherwise pass for noise.

    `noise` is about one standard deviation. `tail` is the largest excess over the level, slowly forgotten.
    `wild` is the mean of |a - b| / (|a| + |b|) over neighbours: near 0 for a calm curve, and 0.5 or more
    for one whose values differ by orders of magnitude.
    """

    count: int = 0
    last: float = 0.0
    level: float = 0.0
    noise: float = 0.0
    tail: float = 0.0
    wild: float = 0.0
    lr: float = 0.0

    def learn(self, value: float, lr: float, pace: float) -> None:
        self.count += 1
        if self.count == 1:
            self.level, self.lr = value, lr
        else:
            rate, total = max(1 / self.count, 0.02), abs(value) + abs(self.last)
            self.noise += rate * (2 * max(value - self.last, 0.0) - self.noise)
            self.wild += rate * ((abs(value - self.last) / total if total else 1.0) - self.wild)
            self.tail = max(0.997 * self.tail, value - self.level)
            rate = max(2 / (self.count + 1), pace)
            self.level += rate * (value - self.level)
            self.lr += rate * (lr - self.lr)
        self.last = value


@dataclass
class Five(Record):
    """Turns every five values into their median, which two outliers cannot move."""

    held: int = 0
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0
    d: float = 0.0

    def add(self, value: float) -> float | None:
        if self.held >= 4:
            self.held = 0
            return sorted((self.a, self.b, self.c, self.d, value))[2]
        self.held += 1
        self.a, self.b, self.c, self.d = self.b, self.c, self.d, value
        return None
