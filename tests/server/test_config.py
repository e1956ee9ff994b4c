"""job.toml as people save it, and the factory."""

import re
import sys
from pathlib import Path

import pytest

from gradward import ConfigError
from gradward._server.config import read_config
from gradward._server.runtime.factory import make_learner

ROOT = Path(__file__).parents[2]
GOLDEN = Path(__file__).parent / "golden" / "job-v1.toml"
LEAST = 'model = "job:make"\nsteps = 5\nworkers = 4\n{}\n[tls]\ncredentials = "hub"\n{}\n'


def read(folder, content):
    path = folder / "job.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_config(path)


def test_every_key_of_version_1_keeps_its_meaning():
    config, folder = read_config(GOLDEN), GOLDEN.parent
    spec, storage = config.spec, config.storage
    assert (config.factory, str(config.listen), config.max_rise) == ("nets.job:make", "[::1]:7000", 0.25)
    assert (spec.steps, spec.deadline, spec.grace, spec.local_steps) == (100_000, 120, 0.5, 4)
    assert (spec.listed, spec.f, spec.quorum) == (("a", "b", "c.example.org", "d"), 1, 4)
    assert (spec.weights["c.example.org"], spec.operators, spec.decoys) == (1.5, {"ops"}, {"gpu-9"})
    assert config.settings.describe() == {
        "rule": "clip+mean",
        "f": 1,
        "action": "stop",
        "iid": True,
        "momentum": 0.5,
    }
    assert [config.tls.credentials, config.tls.authority, config.tls.crl] == [
        folder / "hub",
        folder / "ca",
        folder / "lists/crl.pem",
    ]
    assert (storage.run_dir, storage.key, storage.heads_dir) == (
        folder / "out",
        folder / "k",
        folder / "heads",
    )
    assert (storage.every, storage.keep, config.policy.every) == (7, 2, 60)
    assert [str(each) for each in config.endpoints] == ["127.0.0.1:29500"]
    assert [type(each).__name__ for each in config.listeners] == [
        "Prometheus",
        "TensorBoard",
        "Webhook",
        "Syslog",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_editors_of_all_kinds_give_the_same_settings(tmp_path, encoding, newline):
    text = LEAST.format('run_dir = "größe" # é', "")
    assert read(tmp_path, text.replace("\n", newline).encode(encoding)) == read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("1h30m", 5400), (" 30 ", 30), ("2 min", 120), ("1.5d", 129600), ("2 weeks", 1209600)],
)
def test_times_are_written_as_everywhere_else(tmp_path, text, seconds):
    policy = GOLDEN.read_text().partition("[attestation]")[2].replace("every = 60", f'every = "{text}"')
    config = read(tmp_path, LEAST.format(f'deadline = "{text}"', f"[attestation]{policy}"))
    assert config.spec.deadline == config.policy.every == seconds


@pytest.mark.parametrize("name", ["a\\nb", "a\\n", "a\\u0000", "a" * 65])
def test_a_name_that_no_certificate_can_have_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match=r"workers has 'a.*on one line"):
        read(tmp_path, LEAST.format("", "").replace("workers = 4", f'workers = ["{name}", "b", "c"]'))


def test_the_example_in_the_docs_is_valid(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)
    assert read(tmp_path, text).settings.iid is False


def test_the_docs_give_the_true_quorums(tmp_path):
    rows = re.findall(r"^\|[^|]+((?:\| \d+ ){7})\|$", (ROOT / "docs/server.md").read_text(), re.MULTILINE)
    assert len(rows) == 4
    for n, *stated in zip(*(map(int, row.split("|")[1:]) for row in rows), strict=True):
        spec = read(tmp_path, LEAST.format("", "").replace("workers = 4", f"workers = {n}")).spec
        assert stated == [spec.quorum, spec.f, n - spec.quorum]


@pytest.mark.parametrize(
    ("top", "rest", "words"),
    [
        ("dedline = 3", "", "Did you mean 'deadline'"),
        ("", "deadline = 3", r"tls\.deadline is in the wrong place. Move it at the top"),
        ('rule = "median"', "", r"Move it under \[guard\]"),
        ("", '[gaurd]\nrule = "x"', "Did you mean 'guard'"),
        ("", '[guard]\nrule = "medain"', r"\[guard\] .*Did you mean 'median'"),
        ("", '[guard]\nrule = "krum"\nf = 1', "needs at least 5 workers"),
        ("", '[guard]\nrule = "monna"\nf = 1', "A server has none"),
        ("", '[guard]\nrule = "mean"\nf = 2', r"guard\.f = 2 leaves no honest majority"),
        ("", "[guard]\niid = False", "near 'iid'.*lower case"),
        ("", '[guard]\niid = "no"', r"guard\.iid must be true or false"),
        ("", "[guard]\naction = []", "Unknown action"),
        ("quorum = 2", "[guard]\nf = 1", "quorum must be from 3"),
        ("deadline = 0", "", "deadline must be seconds above 0"),
        ("deadline = nan", "", "deadline must be seconds above 0"),
        ('deadline = "2 months"', "", "deadline must be seconds above 0"),
        ('deadline = "0ms"', "", "deadline must be seconds above 0"),
        ("", 'operators = "ops\\n"', r"tls\.operators has 'ops\\n', which no certificate can be named"),
        ("", '[honeypot]\ndecoys = ["a\\u202eb"]', r"honeypot\.decoys has 'a\\u202eb'"),
        ("deadline = 2,5", "", "decimal point"),
        ('local_steps = "4"', "", "local_steps must be a whole number.*without quotes"),
        ("listen = 7420", "", "listen must be a host and a port"),
        ('listen = "0.0.0.0:99999"', "", "listen must be a host and a port"),
        ("run_dir = runs/a", "", "Text needs quotes"),
        ("run_dir = \u201cruns\u201d", "", "straight quotes"),
        ('run_dir = "C:\\Users\\me"', "", "forward slashes"),
        ("version = 2", "", "Upgrade"),
        ("guard = 3", "", "must be a table"),
        ("", "[weights]\na = 1", "needs the workers by name"),
        ("", '[attestation]\nkind = "tmp"', "tpm"),
        ("", "[alerts]\nprometheus = 0", r"\[alerts\] Prometheus needs a port"),
    ],
)
def test_a_mistake_gets_the_key_and_the_fix(tmp_path, top, rest, words):
    with pytest.raises(ConfigError, match=rf"job\.toml.*{words}"):
        read(tmp_path, LEAST.format(top, rest))


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("[weights]\na = 1\nb = 1", r"weights\.c is missing"),
        ("[weights]\na = 1\nb = 1\nc = -1", r"weights\.c must be a number above 0"),
        ("[weights]\na = 1\nb = 1\ncc = 1", "Did you mean 'c'"),
        ('[weights]\na = 1\nb = 1\nc = 1\n[guard]\nrule = "median"', "cannot take"),
        ('[honeypot]\ndecoys = "a"', "'a' is in two"),
    ],
)
def test_names_must_agree(tmp_path, rest, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, LEAST.format("", rest).replace("workers = 4", 'workers = ["a", "b", "c"]'))


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "model is missing"), (b"# \xe9\n", "line 1, is not UTF-8"), (b"#" * 2**21, "1 MiB")],
    ids=["empty", "latin-1", "huge"],
)
def test_a_file_that_is_no_job_is_refused(tmp_path, content, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("result", "rest", "words"),
    [
        ("model", "", r"must return \(model, optimizer\)"),
        ("1 / 0", "", r"ZeroDivisionError.*factory\d+\.py:5"),
        ("dict(model=model, optimizer=own, sheduler=1)", "", "Did you mean 'scheduler'"),
        ("torch.nn.Linear(2, 2), own", "", "none of the model's parameters"),
        ("model, own", '[guard]\nrule = "fltrust"', "needs trusted data"),
        (
            "dict(model=model, optimizer=own, validation=lambda m: 1.0)",
            '[guard]\nrule = "fltrust"',
            "gradient",
        ),
        ("dict(model=model, optimizer=own, validation=lambda m: m.bias)", "", "into one loss"),
    ],
)
def test_a_wrong_factory_is_explained(tmp_path, monkeypatch, result, rest, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = f"factory{abs(hash(result + rest))}"
    body = "model = torch.nn.Linear(2, 2)\n own = torch.optim.SGD(model.parameters())"
    (tmp_path / f"{module}.py").write_text(f"import torch\ndef make():\n {body}\n return {result}\n")
    with pytest.raises(ConfigError, match=words):
        make_learner(read(tmp_path, LEAST.format("", rest).replace("job:make", f"{module}:make")))


def test_more_workers_than_a_server_has_names_for_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="a server handles 1 to 1,024"):
        read(tmp_path, LEAST.format("", "").replace("workers = 4", "workers = 1025"))
