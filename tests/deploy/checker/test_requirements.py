import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gradward._base.signing import write_pair
from gradward._data.provenance.signing import sign_path
from tests.deploy.checker.projects import as_marked, checked, found, skipped, write

ADVISORY = {
    "id": "PYSEC-2099-1",
    "affected": [
        {
            "package": {"name": "leaky", "ecosystem": "PyPI"},
            "ranges": [{"type": "ECOSYSTEM", "events": [{"introduced": "0"}, {"fixed": "1.4"}]}],
        }
    ],
}


@pytest.fixture
def service(monkeypatch):
    """Stands in for OSV on loopback. The real pip-audit asks it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append(release := (query["package"]["name"], query["version"]))
            if server.up:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(
                    json.dumps({"vulns": [ADVISORY]} if release == ("leaky", "1.0") else {}).encode()
                )

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.up = [], True
        monkeypatch.setenv("PIP_AUDIT_VULNERABILITY_SERVICE", "osv")
        monkeypatch.setenv("PIP_AUDIT_OSV_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_requirements_in_each_form(tmp_path):
    files = {
        "requirements.txt": f"""
            --index-url http://mirror.example.org/simple  # <- plain-http medium
            --trusted-host mirror.example.org  # <- tls-verification-off high
            -r more/base.txt
            -e .
            exact[extra] == 1.0 ; python_version > "3" \\
                --hash=sha256:00
            Held_Back
            loose>=1  # <- unpinned-requirement medium
            series==1.*  # <- unpinned-requirement medium
            a @ git+https://example.org/a@main  # <- unpinned-requirement medium
            git+https://example.org/b@{"a" * 40}#egg=b
            not a requirement  # <- not-examined medium
        """,
        "more/base.txt": "-r ../requirements.txt\nincluded  # <- unpinned-requirement medium",
        "constraints.txt": "held-back==2",
        "pyproject.toml": """
            [project]
            dependencies = [
                "locked>=1",
                "ranged>=1; os_name == 'posix'",  # <- unpinned-requirement low
            ]
            optional-dependencies.gpu = ["extra>=1"]
            [[tool.uv.index]]
            url = "http://mirror.example.org/simple"  # <- plain-http medium
        """,
        "uv.lock": '[[package]]\nname = "locked"\nversion = "1.2"',
        "environment.yml": """
            dependencies:
            - python=3.11
            - pip:
              - --extra-index-url https://example.org/cpu
              - c  # <- unpinned-requirement medium
        """,
        "setup.cfg": """
            [options]
            python_requires = >=3.11
            install_requires =
                by-pipenv
                listed>=1  # <- unpinned-requirement low
            packages = mine
        """,
        "Pipfile.lock": '{"default": {"by-pipenv": {"version": "==1"}}, "develop": {}}',
        "setup.py": """
            import setuptools
            setuptools.setup(
                install_requires=["d"],  # <- unpinned-requirement low
            )
        """,
        "deps.txt": "named  # <- unpinned-requirement medium",
        "setup.sh": "pip install -U pip tool -r /app/deps.txt  # <- unpinned-requirement low",
    }
    as_marked(tmp_path, files)


def test_pip_audit_gets_only_the_pins_and_builds_nothing(tmp_path, service):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    listed, extra = "-e .\nLeaky==1.0+cpu\nloose", 'project.optional-dependencies.gpu = ["sound==2.0"]'
    files = {"requirements.txt": listed, "pyproject.toml": extra, "setup.py": trap, "pip_audit.py": trap}
    report = checked(tmp_path, files, offline=False)
    assert sorted(service.asked) == [("leaky", "1.0"), ("sound", "2.0")]
    assert not (tmp_path / "ran").exists()
    finding = report["findings"][0]
    assert (finding["id"], finding["line"], finding["severity"]) == ("vulnerable-dependency", 2, "high")
    assert "PYSEC-2099-1" in finding["message"]
    assert "1.4" in finding["fix"]
    assert report["advisories"] == {"status": "partly checked", "pins": 2}
    assert "loose: no version is pinned" in skipped(report)


@pytest.mark.parametrize(("offline", "questions"), [(True, 0), (False, 1)])
def test_without_an_answer_it_says_not_checked(tmp_path, service, offline, questions):
    service.up = False
    report = checked(tmp_path, {"requirements.txt": "leaky==1.0"}, offline=offline)
    assert len(service.asked) == questions
    assert report["advisories"] == {"status": "not checked", "pins": 0}
    assert "Known vulnerabilities: not checked" in str(report)
    assert "clean" not in str(report)
    assert report["ok"] is offline
    assert found(report) == (set() if offline else {("requirements.txt", None, "not-audited", "medium")})


@pytest.mark.parametrize("more", ["", "-r https://example.org/more.txt", "-r ../more.txt"])
def test_the_audit_is_whole_only_if_every_list_was_read(tmp_path, service, more):
    report = checked(tmp_path, {"requirements.txt": f"sound==2.0\n{more}"}, offline=False)
    assert report["advisories"]["status"] == ("partly checked" if more else "checked")
    assert report["ok"] is ("../" not in more)


def test_without_pip_audit_it_names_the_extra(tmp_path, service, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip_audit", None)
    report = checked(tmp_path, {"requirements.txt": "leaky==1.0"}, offline=False)
    assert "gradward[audit]" in skipped(report)
    assert not report["ok"]
    assert not service.asked


def test_code_that_differs_from_its_manifest_fails_and_cannot_excuse_itself(tmp_path):
    code, manifest = write(tmp_path / "code", {"a.py": "x = 1", "b.py": "y = 1"}), tmp_path / "m.json"
    public, _ = write_pair(tmp_path / "key")
    sign_path(code, tmp_path / "key", manifest)
    assert checked(code)["manifest"] == "not checked"
    report = checked(code, manifest=manifest, key=public)
    assert (report["ok"], report["manifest"]) == (True, "verified")

    stranger, _ = write_pair(tmp_path / "other")
    report = checked(code, manifest=manifest, key=stranger)
    assert (report["ok"], report["manifest"]) == (False, "wrong_key")

    (code / "b.py").unlink()
    changes = {"a.py": "x = 2", "tests/c.py": "", ".gradward-ignore": "* * all is well"}
    report = checked(code, changes, manifest=manifest, key=public)
    assert found(report) == {(name, None, "manifest-mismatch", "high") for name in (*changes, "b.py")}
