import os
import shutil
import sys
import sysconfig
import types

import pytest

from gradward._base.errors import ConfigError
from gradward._server.attestation import measurement
from gradward._server.attestation.measurement import measure
from tests.server.attestation.workers import install, project, use_packages, write

MATHS = {"maths/__init__.py": "PI = 3\n", "maths/fast.so.1": "ELF"}


def test_digests_of_version_1_never_change(code, monkeypatch, tmp_path):
    """They are in users' job.toml files."""
    use_packages(monkeypatch, install(tmp_path / "site", "Some_Maths", "1.0", MATHS))
    found = measure(code)
    assert found.code == "252b0a4be24b585180e5c67dd29c5068e1ebd267a954786c9da45a5f5228719e"
    assert found.installed["some-maths"] == (
        "1.0 bda381193276ac3a7122a1bd78fc31ca3fb1ecc6bd85b1f5673cf4f641f0a4e0"
    )


def test_the_same_code_measures_the_same_on_another_machine(code, tmp_path):
    other = project(tmp_path / "elsewhere" / "copy")
    write(code, {"caf\u00e9.py": ""})
    write(other, {"cafe\u0301.py": ""})
    os.utime(other / "train.py", (1, 1))
    (other / "train.py").chmod(0o700)
    assert measure(code).code == measure(other).code


def test_what_a_job_writes_is_not_measured(code, tmp_path):
    before = measure(code).code
    written = """last.pt best.pth run/audit.jsonl run/model.safetensors train.log certs/ann.pem certs/ann.key
        __pycache__/train.cpython-311.pyc nets/__pycache__/a.pyc .git/hooks/a.py .train.py.swp .#train.py
        wandb/run-1/files/code/train.py out/checkpoint-500/modeling.py torchinductor_me/ab/cd.py
        env/pyvenv.cfg env/bin/tool.py cache/CACHEDIR.TAG cache/made.py"""
    write(code, dict.fromkeys(written.split(), "x"))
    (code / "scratch").symlink_to(write(tmp_path / "scratch", {"other/job.py": ""}))
    (code / "nets" / "loop").symlink_to(code)
    (code / "dangling.py").symlink_to("nowhere")
    (code / "knot").symlink_to("knot")
    os.mkfifo(code / "pipe.py")
    assert measure(code).code == before


@pytest.mark.parametrize(
    "name",
    ["train.py", "nets/__init__.py", "json.py", "json.pyc", "a-b/c/op.so", "op.cu", "wandb/__init__.py"],
)
def test_any_code_that_is_edited_or_added_shows(code, name):
    before = measure(code).code
    assert measure(write(code, {name: "import os\n"})).code != before


def test_renamed_and_linked_code_shows(code, tmp_path):
    seen = {measure(code).code}
    (code / "train.py").rename(code / "main.py")
    seen.add(measure(code).code)
    (code / "lib").symlink_to(write(tmp_path / "lib", {"a.py": "1"}))
    seen.add(measure(code).code)
    write(tmp_path / "lib", {"a.py": "2"})
    assert len(seen | {measure(code).code}) == 4


def test_by_default_it_is_the_scripts_folder_unless_that_is_shared(code, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(code / "train.py")))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(code / ".venv" / "bin"))
    assert sorted(measure().files) == ["nets/__init__.py", "train.py"]
    monkeypatch.setenv("HOME", str(code))
    assert sorted(measure().files) == ["train.py"]
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace())
    with pytest.raises(ConfigError, match="Pass code="):
        measure()


def test_nothing_or_too_much_to_measure_is_an_error(code, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="missing: No such file"):
        measure(tmp_path / "missing")
    with pytest.raises(ConfigError, match="no code in"):
        measure(write(tmp_path / "data", {"a.csv": ""}))
    monkeypatch.setattr(measurement, "MOST_ENTRIES", 6)
    with pytest.raises(ConfigError, match=r"too large.*CACHEDIR\.TAG"):
        measure(write(code, {f"images/{at}.png": "" for at in range(5)}))
    assert len(measure(write(code, {"images/CACHEDIR.TAG": ""})).files) == 2


def test_the_same_packages_measure_the_same_wherever_they_are_installed(code, tmp_path, monkeypatch):
    seen = set()
    for place in ("one", "another"):
        local = {"../bin/run.py": f"#!/{place}/python", f"maths/__pycache__/{place}.pyc": place}
        site = use_packages(monkeypatch, install(tmp_path / place / "site", "maths", "1.0", MATHS | local))
        install(site, "mine", "0.1", {"_mine.pth": f"/{place}/src"})
        write(site, {"mine-0.1.dist-info/direct_url.json": '{"dir_info": {"editable": true}}'})
        seen.add(measure(code).packages)
        os.utime(site / "maths/__init__.py", (2**32, 2**32))
        monkeypatch.syspath_prepend(install(tmp_path / place / "_vendor", place, "1", {}))
        seen.add(measure(code).packages)
    assert len(seen) == 1


def test_any_change_to_the_packages_shows(code, tmp_path, monkeypatch):
    site = use_packages(monkeypatch, install(tmp_path / "site", "maths", "1.0", MATHS))
    os.utime(site / "maths/__init__.py", (1, 1))
    os.utime(site / "maths/fast.so.1", (1, 1))
    os.utime(site / "maths-1.0.dist-info/RECORD", (2, 2))
    changes = [
        lambda: None,
        lambda: write(site, {"maths/__init__.py": "PI = 4\n"}),
        (site / "maths/fast.so.1").unlink,
        lambda: install(site, "maths", "1.0", {"maths/__init__.py": "PI = 22 / 7\n"}),
        lambda: shutil.move(site / "maths-1.0.dist-info", site / "maths-1.1.dist-info"),
        lambda: write(site, {"old-2.0-py3.11.egg-info": ""}),
        lambda: monkeypatch.setenv("PYTHONPATH", str(install(tmp_path / "more", "maths", "9", {}))),
    ]
    assert len({(change(), measure(code).packages)[1] for change in changes}) == len(changes)
