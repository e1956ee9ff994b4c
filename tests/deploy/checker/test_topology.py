from dataclasses import replace

import pytest

from gradward._core.aggregation import catalogue
from tests.deploy.checker.projects import checked, found, protected


def withstood(report):
    rows = report["topologies"]["ranked"]
    assert [row["rank"] for row in rows] == [1, 2, 3, 4, 5]
    assert [row["without_gradward"]["withstands"] for row in rows] == [0] * 5
    return [(row["topology"], row["with_gradward"]["withstands"]) for row in rows]


def test_topologies_are_ranked_at_the_launchs_size_and_hosts(tmp_path):
    launch = "torchrun --nnodes 3 --nproc-per-node 8 a.py"
    report = checked(tmp_path, {"a.py": protected(), "run.sh": launch})
    # The server's quorum of 17 holds 8. A host of 8 falls to 4, and two hosts must. A neighbourhood has 5.
    assert withstood(report) == [
        ("parameter server", 8),
        ("ring", 11),
        ("hierarchical", 7),
        ("tree", 7),
        ("gossip", 2),
    ]


def test_verified_mode_ranks_first_where_it_withstands_more_hostile_workers(tmp_path):
    report = checked(tmp_path, {"a.py": protected(more=", verify=True")}, workers=24)
    assert withstood(report)[:2] == [("ring", 11), ("parameter server", 8)]


def test_the_figures_follow_the_rules_own_code(tmp_path, monkeypatch):
    files = {"a.py": protected(more=', rule="median"')}
    assert ("ring", 7) in withstood(checked(tmp_path, files, workers=16))
    stricter = replace(catalogue.RULES["median"], needs=lambda f, *_: 5 * f + 1)
    monkeypatch.setitem(catalogue.RULES, "median", stricter)
    assert ("ring", 3) in withstood(checked(tmp_path, files, workers=16))


@pytest.mark.parametrize(
    ("more", "workers", "words"),
    [
        ("", 2, "withstand no bad one"),
        (', rule="bulyan", f=2', 8, "needs at least 11 workers"),
        (', topology="hierarchical(size=5)"', 6, "withstand no bad one"),
        (', rule="bulyan", f=2', 11, None),
        (", loader=loader, iid=None", 8, None),
        (', rule="median"', 2048, "Use rule auto"),
        ("", 16385, "1 to 16384 workers"),
        (', rule="krum", f=settings.f', 3, None),
        (', rule="multi_krum", f=1, m=8', 8, "needs at least 9 workers"),
    ],
)
def test_settings_that_withstand_nobody_are_a_finding(tmp_path, more, workers, words):
    report = checked(tmp_path, {"a.py": protected(more=more)}, workers=workers)
    messages = [each["message"] for each in report["findings"] if each["id"] == "no-tolerance"]
    assert [words in message for message in messages] == [True] * bool(words)


def test_rule_auto_is_ranked_at_more_workers_than_a_server_takes(tmp_path):
    report = checked(tmp_path, {"a.py": protected(more=", loader=loader, iid=None")}, workers=16384)
    assert not found(report, "no-tolerance")
    assert report["topologies"]["workers"] == 16384
    assert {("ring", 8191), ("parameter server", 0)} <= set(withstood(report))


def test_a_servers_own_settings_are_used(tmp_path):
    settings = (
        'model = "a:b"\nworkers = 9\nquorum = 9\n[tls]\n credentials = "hub"\n[guard]\naction = "watch"'
    )
    report = checked(tmp_path, {"job.toml": settings})
    assert withstood(report)[0] == ("parameter server", 4)
    assert found(report) == {("job.toml", 7, "guard-off", "high")}
    masked = checked(tmp_path, {"job.toml": settings.replace("quorum = 9", "quorum = 3\nsecure_groups = 3")})
    assert ("parameter server", 1) in withstood(masked)
    masked = checked(tmp_path, {"job.toml": settings.replace("quorum = 9", "secure_groups = 4")})
    assert found(masked, "no-tolerance") == {("job.toml", 2, "no-tolerance", "medium")}
