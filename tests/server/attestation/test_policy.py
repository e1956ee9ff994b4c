import tomllib

import pytest

from gradward._base.errors import ConfigError
from gradward._server.attestation.policy import Policy
from tests.server.attestation.tpms import DER, PEM, Maker

A, ROOT = "ab" * 32, Maker().certificate
TABLE = {"kind": "tpm", "code": A, "packages": [A], "roots": "roots.pem"}


@pytest.fixture
def base(tmp_path):
    (tmp_path / "roots.pem").write_bytes(pem := ROOT.public_bytes(PEM))
    (tmp_path / "windows.pem").write_bytes(b"\xef\xbb\xbf# Ours\r\n" + 2 * pem.replace(b"\n", b"\r\n"))
    (tmp_path / "wide.pem").write_text(pem.decode(), "utf-16")
    (tmp_path / "root.cer").write_bytes(ROOT.public_bytes(DER))
    (tmp_path / "cut.pem").write_bytes(pem[:93] + pem[158:])
    (tmp_path / "page.html").write_text("<h1>Not found</h1>")
    return tmp_path


def test_values_are_read_as_other_tools_print_them(base):
    text = f"""
        kind = "TPM"
        code = "sha256:{A}"
        packages = [" {A.upper()} "]
        roots = ["windows.pem", "root.cer", "wide.pem"]
        pcrs.7 = "0x{A.upper()}"
        machines."ann.example.org" = "{":".join(["AB"] * 32)}"
    """
    policy = Policy.from_table(tomllib.loads(text), base)
    assert (policy.kind, policy.every, len(policy.verifier.roots)) == ("tpm", 600.0, 4)
    assert policy.verifier.allowed.code == policy.verifier.allowed.packages == {A}
    assert (policy.verifier.pcrs, policy.verifier.machines) == ({7: {A}}, {"ann.example.org": {A}})
    assert Policy.from_table(TABLE | {"every": 0.5}, base).every == 0.5


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"evry": 1}, "evry: .*Did you mean 'every'"),
        ({"kind": None}, "kind is missing"),
        ({"kind": "tmp"}, "kind: .*Did you mean 'tpm'"),
        ({"kind": "self-reported"}, "roots cannot be checked without a TPM"),
        *[({"every": value}, "every is .*seconds") for value in (0, True, "10m", float("nan"), 10**400)],
        ({"code": []}, "code has no value.*gradward attest measure"),
        ({"packages": None}, "packages has no value"),
        ({"code": [A, A[1:]]}, "code has .* not 64"),
        ({"code": 0xAB}, "code has .* in quotes"),
        ({"roots": None}, "roots must name"),
        ({"roots": []}, "roots must name"),
        ({"roots": "gone.pem"}, "roots: .*gone.pem is not a file"),
        ({"roots": "page.html"}, "roots: .*holds no certificate"),
        ({"roots": "cut.pem"}, "roots: .*damaged"),
        ({"pcrs": [0, 7]}, "pcrs must be a table"),
        ({"pcrs": {"16": A}}, "pcrs.16 .*software can reset"),
        ({"pcrs": {"23": A}}, "pcrs.23 .*software can reset"),
        ({"pcrs": {"every": 60}}, "pcrs.every .*Move every up"),
        ({"machines": {}}, "machines is empty"),
        ({"machines": {"ann": {"org": A}}}, "machines.ann .*dots in quotes"),
        ({"machines": {"ann": "node-1"}}, "machines.ann has 'node-1'"),
    ],
)
def test_an_error_names_the_key_and_the_fix(base, keys, said):
    with pytest.raises(ConfigError, match=rf"^attestation\.{said}"):
        Policy.from_table({key: value for key, value in (TABLE | keys).items() if value is not None}, base)
