"""`gradward attest`: measure a worker's code, or inspect its hardware's evidence, for a server's policy."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._cli.groups import Group
from gradward._cli.options import Json, argument, option
from gradward._cli.output import print_result

_BOOT_PCRS = range(16)
_UNUSED = ("00" * 32, "ff" * 32)

attest = Group("attest", "Measure a worker's code, or inspect its hardware's evidence.")


@attest.command("measure")
def measure_code(
    code: Annotated[
        Path | None, argument("[CODE]", "The folder or file that workers measure. Default: this folder.")
    ] = None,
    tpm: Annotated[
        str | None, option("TCTI", "Also read this TPM, such as /dev/tpmrm0, for a policy that needs one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure code and this Python's packages, and print the table to paste into job.toml.

    Run it on a worker that you trust, in the environment that it trains in.
    """
    from gradward._server import SELF_REPORTED, TPM, describe_tpm, is_shared, measure

    if code is None and is_shared(Path.cwd()):
        raise ConfigError(
            f"{printable(Path.cwd())} is a shared folder, so a worker here measures only its script. "
            "Name it: gradward attest measure train.py"
        )
    path = code or Path.cwd()
    found = measure(path)
    machine, pcrs = (None, {}) if tpm is None else describe_tpm(tpm, _BOOT_PCRS)
    document = {
        "kind": SELF_REPORTED if tpm is None else TPM,
        "code": found.code,
        "packages": found.packages,
        "machine": machine,
        "pcrs": {str(index): value for index, value in pcrs.items() if value not in _UNUSED},
        "files": dict(sorted(found.files.items())),
        "installed": dict(sorted(found.installed.items())),
    }
    alone = path.is_file() and not is_shared(path.resolve().parent)
    print_result(as_json, document, _policy_lines(document, path, alone=alone))


@attest.command("inspect")
def inspect(
    evidence: Annotated[Path, argument("EVIDENCE", "A report or a quote: binary, hexadecimal or base64.")],
    kind: Annotated[str, option("KIND", "sev-snp, tdx, sgx or nvidia.")],
    trust: Annotated[
        list[Path],
        option("FILE...", "The maker's certificates and revocation lists (PEM or DER), or collateral."),
    ],
    at: Annotated[
        str | None,
        option("DATE", "Verify as of this time, such as 2025-07-01 or 2025-07-01T12:00. Default: now."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether a confidential VM's, an enclave's or a GPU's evidence is genuine, and what it claims.

    Prints the lines for job.toml. It uses no network. Exits with 1 unless the evidence is genuine.
    """
    from gradward._server import inspect_evidence

    found = inspect_evidence(evidence, kind, trust, datetime.now(UTC) if at is None else _moment(at))
    print_result(as_json, found.document(), found.lines(), ok=found.genuine)


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper().removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ConfigError(
            f"--at is {text[:40]!a}, which is not a date. Write the year first, as in 2025-07-01 or "
            "2025-07-01T12:00. The time is UTC unless it has an offset."
        ) from None


def _policy_lines(document: dict[str, Any], path: Path, *, alone: bool) -> Iterator[str]:
    yield "[attestation]"
    if document["machine"] is None:
        yield "# Self-reported: this catches mistakes, but a hostile worker can claim any measurement."
    yield f'kind = "{document["kind"]}"'
    yield f"# {plural(len(document['files']), 'file')} at {printable(path)}"
    if alone:
        yield "# Workers measure their script's whole folder, unless you pass this file as code=."
    yield f'code = ["{document["code"]}"]'
    yield f"# {plural(len(document['installed']), 'package')}, with Python itself"
    yield f'packages = ["{document["packages"]}"]'
    if document["machine"] is None:
        return
    yield "# Put the root and intermediate certificates of your TPMs' makers in this file."
    yield 'roots = ["tpm-roots.pem"]'
    yield ""
    yield "# Without this table, any TPM from those makers is accepted. List every worker by name."
    yield "# [attestation.machines]"
    yield f'# "worker-1" = ["{document["machine"]}"]'
    if document["pcrs"]:
        yield ""
        yield "# To require this boot, keep the PCRs that stay the same from one boot to the next."
        yield "# [attestation.pcrs]"
        yield from (f'# {index} = ["{value}"]' for index, value in document["pcrs"].items())
