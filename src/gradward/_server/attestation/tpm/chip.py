"""What a worker asks of its TPM. Nothing is stored in it, and only PCR 23 is changed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import rsa

from gradward._base.errors import ConfigError
from gradward._server.attestation.certificates import MOST_CERTIFICATES, Certificate, split_der
from gradward._server.attestation.messages import DIGEST
from gradward._server.attestation.tpm.structures import CODE_PCR, sized
from gradward._server.attestation.tpm.tools import Tools

_EK_CERTIFICATE, _EK_CHAIN, _EK_HANDLE = 0x01C00002, range(0x01C00100, 0x01C00200), 0x81010001
# With noda, a power cut does not count towards the TPM's lockout.
_AK = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"
_CREDENTIAL_FILE = bytes.fromhex("badcc0de00000001")


@dataclass(frozen=True)
class Keys:
    """The attestation key's public part, and the saved contexts that load it and the EK.

    The contexts are good until the TPM is reset. An EK that the TPM keeps has none.
    """

    public: bytes
    context: bytes
    endorsement_context: bytes | None


def read_chain(tools: Tools) -> tuple[list[bytes], rsa.RSAPublicKey]:
    """The EK's certificate, then any of its issuers that the TPM holds; and the EK."""
    indices = _handles(tools, "nv-index")
    try:
        chain = split_der(_read_index(tools, _EK_CERTIFICATE))[:1] if _EK_CERTIFICATE in indices else []
        key = Certificate.read(chain[0]).public_key() if chain else None
        chain += split_der(b"".join(_read_index(tools, at) for at in indices if at in _EK_CHAIN))
    except ConfigError:
        raise
    except ValueError:
        key = None
    if not isinstance(key, rsa.RSAPublicKey):
        raise ConfigError(
            f"This TPM has no readable RSA EK certificate at NV index {_EK_CERTIFICATE:#x}. "
            "Get it from the maker (tpm2_getekcertificate), and store it there as DER (tpm2_nvwrite)."
        )
    return chain[:MOST_CERTIFICATES], key


def make_keys(tools: Tools, endorsement: rsa.RSAPublicKey) -> Keys:
    """The AK is a primary key, so every process on the machine derives the same one."""
    context = _endorsement_context(tools, endorsement)
    tools.run("createprimary", "-Ce", "-gsha256", "-Gecc256:ecdsa-sha256:null", "-a", _AK, "-c", "ak")
    tools.run("readpublic", "-c", "ak", "-o", "public")
    tools.flush("transient-object")
    return Keys(tools.read("public")[2:], tools.read("ak"), context)


def activate(tools: Tools, keys: Keys, credential: bytes, seed: bytes) -> bytes:
    """The secret in a credential."""
    tools.write("ak", keys.context)
    tools.write("ek", keys.endorsement_context or b"")
    tools.write("credential", _CREDENTIAL_FILE + sized(credential) + sized(seed))
    endorsement = "ek" if keys.endorsement_context else hex(_EK_HANDLE)
    tools.run("startauthsession", "--policy-session", "-S", "session")
    try:
        tools.run("policysecret", "-S", "session", "-c", "e")
        files = "-Psession:session", "-icredential", "-osecret"
        tools.run("activatecredential", "-c", "ak", "-C", endorsement, *files)
    finally:
        tools.flush("transient-object")
        tools.run("flushcontext", "session")
    return tools.read("secret")


def read_pcrs(tools: Tools, indices: Sequence[int]) -> list[bytes]:
    if not indices:
        return []
    tools.run("pcrread", _selection(indices), "-o", "pcrs")
    values = tools.read("pcrs")
    if len(values) != DIGEST * len(indices):
        raise ConfigError("This TPM has no SHA-256 bank of PCRs. Turn it on in the firmware's settings.")
    return [values[at : at + DIGEST] for at in range(0, len(values), DIGEST)]


def quote(
    tools: Tools, keys: Keys, measured: Sequence[bytes], boot: Sequence[int], binding: bytes
) -> tuple[bytes, bytes]:
    """Put the measurement in PCR 23, whatever was there. Returns a quote and its signature."""
    tools.write("ak", keys.context)
    tools.write("binding", binding)
    tools.run("pcrreset", str(CODE_PCR))
    tools.run("pcrextend", *(f"{CODE_PCR}:sha256={part.hex()}" for part in measured))
    selection = _selection([*boot, CODE_PCR])
    tools.run("quote", "-c", "ak", "-l", selection, "-qbinding", "-gsha256", "-mquote", "-ssignature")
    tools.flush("transient-object")
    return tools.read("quote"), tools.read("signature")


def _endorsement_context(tools: Tools, endorsement: rsa.RSAPublicKey) -> bytes | None:
    modulus = endorsement.public_numbers().n.to_bytes((endorsement.key_size + 7) // 8)
    if _EK_HANDLE in _handles(tools, "persistent"):
        tools.run("readpublic", "-c", hex(_EK_HANDLE), "-o", "public")
        if tools.read("public").endswith(modulus):
            return None
    tools.run("createek", "-Grsa", "-c", "ek", "-u", "public")
    tools.flush("transient-object")
    if not tools.read("public").endswith(modulus):
        raise ConfigError(
            f"This TPM's endorsement key is not the one in its certificate. Put the right key at "
            f"{_EK_HANDLE:#x}, or get a new certificate from the maker."
        )
    return tools.read("ek")


def _handles(tools: Tools, kind: str) -> list[int]:
    return sorted(int(each, 16) for each in re.findall(r"0x\w+", tools.run("getcap", f"handles-{kind}")))


def _read_index(tools: Tools, index: int) -> bytes:
    tools.run("nvread", hex(index), "-o", "index")
    return tools.read("index")


def _selection(indices: Sequence[int]) -> str:
    return "sha256:" + ",".join(map(str, indices))
