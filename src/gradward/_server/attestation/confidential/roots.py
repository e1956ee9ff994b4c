"""The root certificates that the makers publish."""

import hashlib

from gradward._server.attestation.certificates import Certificate

AMD, INTEL, NVIDIA, NVIDIA_RIMS = "AMD", "Intel", "NVIDIA", "NVIDIA's RIMs"
# The SHA-256 of the makers' root certificates. Only Intel's is trusted without being in a trust file.
_PUBLISHED = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": AMD,  # ARK-Milan
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": AMD,  # ARK-Genoa
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": AMD,  # ARK-Turin
    "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3": INTEL,  # Intel SGX Root CA
    "102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48": NVIDIA,  # NVIDIA Device Identity CA
    "12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1": NVIDIA_RIMS,  # CoRIM signing
}


def maker_of(root: Certificate) -> str | None:
    return _PUBLISHED.get(hashlib.sha256(root.der).hexdigest())
