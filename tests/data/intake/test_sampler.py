import itertools
import json
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from gradward import ConfigError, Verdict
from gradward._base.signing import write_pair
from gradward.data import KeyedSampler

KEY = bytes(range(32))
GOLDEN = Path(__file__).parent / "golden" / "order-v1.json"


def order(key=KEY, epoch=0, seed=0):
    sampler = KeyedSampler(range(20), 1, 0, seed=seed, key=key)
    sampler.set_epoch(epoch)
    return list(sampler)


def steps_of(sampler, epochs, batch_size, accumulate, drop_last):
    loader = DataLoader(range(23), batch_size, sampler=sampler, drop_last=drop_last)
    for epoch in epochs:
        sampler.set_epoch(epoch)
        batches = (batch.tolist() for batch in loader)
        while step := list(itertools.chain(*itertools.islice(batches, accumulate))):
            yield step


def test_the_order_of_version_1_never_changes():
    assert [order(), order(epoch=1), order(seed=1)] == json.loads(GOLDEN.read_text())


def test_key_seed_and_epoch_each_change_the_order():
    orders = [order(), order(key=bytes(32)), order(epoch=1), order(seed=1)]
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize(("count", "ranks"), [(12, 3), (13, 4), (2, 5), (0, 2)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_shares_are_as_even_and_as_whole_as_the_stock_ones(count, ranks, drop_last):
    def dealt(kind, **key):
        samplers = [kind(range(count), ranks, rank, drop_last=drop_last, **key) for rank in range(ranks)]
        return [(len(each), len(list(each))) for each in samplers], len(set(itertools.chain(*samplers)))

    assert dealt(KeyedSampler, key=KEY) == dealt(DistributedSampler)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_step_can_be_told_afterwards_and_resumed_from(accumulate, drop_last):
    loading = {"batch_size": 3, "accumulate": accumulate, "drop_last": drop_last}
    steps = list(steps_of(KeyedSampler(range(23), 3, 2, key=KEY), range(4), **loading))
    afterwards = KeyedSampler(23, 3, 0, key=KEY)
    for step, indices in enumerate(steps):
        assert afterwards.seen(2, step, **loading) == indices
        again = KeyedSampler(range(23), 3, 2, key=KEY)
        epoch = again.resume(step, **loading)
        iter(again)
        assert list(steps_of(again, range(epoch, 4), **loading)) == steps[step:]
    verdict = Verdict(worker=2, since=1, step=3, kind="far", reason="", parameters=())
    assert afterwards.seen(verdict, **loading) == list(itertools.chain(*steps[1:4]))


def test_a_key_file_means_the_same_with_other_line_ends(tmp_path):
    public, _ = write_pair(key := tmp_path / "key")
    (tmp_path / "copy").write_bytes(key.read_bytes().replace(b"\n", b"\r\n"))
    assert order(key) == order(str(tmp_path / "copy")) == order(key.read_bytes())
    with pytest.raises(ConfigError, match="no secret"):
        order(public)


def test_the_fingerprint_follows_the_key_and_the_settings_but_not_the_rank():
    prints = [
        KeyedSampler(*each, key=KEY).fingerprint for each in ((9, 2, 0), (9, 2, 1), (9, 3, 0), (8, 2, 0))
    ]
    assert prints[0] == prints[1]
    assert len({*prints, KeyedSampler(9, 2, 0, key=bytes(32)).fingerprint}) == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: order(b"short"), "from 16 bytes"),
        (lambda: order(42), "type int"),
        (lambda: order("my secret passphrase"), "^(?!.*passphrase).*no such file"),
        (lambda: KeyedSampler(9, key=KEY), "after init_process_group"),
        (lambda: KeyedSampler(9, 2, 2, key=KEY), "rank 2"),
        (lambda: KeyedSampler(9, 2, 0, shuffle=False, key=KEY), "not shuffled"),
        (lambda: KeyedSampler(9, 2, 0, key=KEY).seen(2, 0, batch_size=1), "no rank"),
        (lambda: KeyedSampler(9, 2, 0, key=KEY).seen(0, -1, batch_size=1), "`step`"),
        (lambda: KeyedSampler(9, 2, 0, key=KEY).seen(0, 0, batch_size=6, drop_last=True), "no batch"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
