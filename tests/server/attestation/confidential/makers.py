"""AMD, Intel and NVIDIA as they exist only for the tests: each has a root, and makes machines that sign.

The layouts are written from the makers' specifications, and share no code with the verifiers.
"""

import datetime
import hashlib
import json
import os
import struct
from dataclasses import dataclass, field

from asn1crypto import core, parser
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

from gradward._server.attestation.policy import Policy
from tests.server.attestation.tpms import DER, END, PEM, START, named

GOOD, OTHER = b"\x11" * 48, b"\x22" * 48
NOW = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
PAST = START + datetime.timedelta(days=30)
_PSS = padding.PSS(padding.MGF1(hashes.SHA384()), 48)


def sequence(*parts):
    return parser.emit(0, 1, 16, b"".join(parts))


def raw_signature(key, data, size, order="big"):
    digest = hashes.SHA256() if key.curve.name == "secp256r1" else hashes.SHA384()
    return b"".join(
        n.to_bytes(size, order) for n in utils.decode_dss_signature(key.sign(data, ec.ECDSA(digest)))
    )


def placed(size, fields):
    data = bytearray(size)
    for at, value in fields.items():
        data[at : at + len(value)] = value
    return bytes(data)


def flip(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def saved(folder, *contents):
    """Each in a file of its own."""
    paths = [folder / f"{hashlib.sha256(each).hexdigest()[:12]}" for each in contents]
    for path, each in zip(paths, contents, strict=True):
        path.write_bytes(each)
    return paths


def policy_table(folder, maker, **keys):
    trust = [str(path) for path in saved(folder, *maker.trust())]
    kind = {} if isinstance(maker, Nvidia) else {"kind": maker.kind}
    return kind | {"trust": trust, "measurement": maker.measurement} | keys


def policy(folder, maker, **keys):
    return Policy.from_table(policy_table(folder, maker, **keys), folder)


class Holder:
    """A key and its certificate: a root, or one that `parent` issued."""

    def __init__(self, name, key, parent=None, *, ca=True, extensions=(), end=END, serial=None):
        self.key, self.name, issuer = key, named(name), parent or self
        serial = serial or x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer.name, self.name, key.public_key(), serial, START, end)
        builder = builder.add_extension(x509.BasicConstraints(ca, None), critical=True)
        for identifier, value in dict(extensions).items():
            extension = x509.UnrecognizedExtension(x509.ObjectIdentifier(identifier), value)
            builder = builder.add_extension(extension, critical=False)
        self.certificate = issuer.sign(builder)
        self.der, self.pem = (self.certificate.public_bytes(each) for each in (DER, PEM))

    def sign(self, builder):
        if isinstance(self.key, rsa.RSAPrivateKey):
            return builder.sign(self.key, hashes.SHA384(), rsa_padding=_PSS)
        return builder.sign(self.key, hashes.SHA256() if self.key.key_size == 256 else hashes.SHA384())

    def crl(self, *revoked, end=END, form=DER):
        entries = [
            x509.RevokedCertificateBuilder(each.certificate.serial_number, START).build() for each in revoked
        ]
        builder = x509.CertificateRevocationListBuilder(self.name, START, end, [], entries)
        return self.sign(builder.add_extension(x509.CRLNumber(1), critical=False)).public_bytes(form)


def p256():
    return ec.generate_private_key(ec.SECP256R1())


def p384():
    return ec.generate_private_key(ec.SECP384R1())


class Amd:
    kind, measurement = "sev-snp", GOOD.hex()

    def __init__(self, product="Milan"):
        self.product = product
        self.root = Holder(f"ARK-{product}", rsa.generate_private_key(65537, 2048))
        self.signer = Holder(f"SEV-{product}", rsa.generate_private_key(65537, 2048), self.root)

    def trust(self):
        return [self.signer.pem + self.root.pem]

    def machine(self, **options):
        return AmdMachine(self, **options)


@dataclass
class AmdMachine:
    maker: Amd
    measurement: bytes = GOOD
    policy: int = 0x30000
    snp: int = 8
    version: int = 2
    vlek: bool = False
    masked: bool = False
    end: datetime.datetime = END
    supplies: bool = True  # Whether its host adds the certificate.
    changes: dict = field(default_factory=dict)  # Other bytes to sign, by offset.
    kind = "sev-snp"

    def __post_init__(self):
        self.turin = self.maker.product == "Turin"
        self.chip = os.urandom(8 if self.turin else 64)
        levels = {1: 3, 2: 1, 3: self.snp, 8: 213} | ({9: 2} if self.turin else {})
        extensions = {f"3.{arc}": core.Integer(level).dump() for arc, level in levels.items()}
        extensions["2"] = core.IA5String(self.maker.product + "-B0" * (not self.turin)).dump()
        extensions |= {"5": core.IA5String("cloud.example").dump()} if self.vlek else {"4": self.chip}
        extensions = {f"1.3.6.1.4.1.3704.1.{arc}": value for arc, value in extensions.items()}
        name, signer = "SEV-VLEK" if self.vlek else "SEV-VCEK", self.maker.signer
        leaf = Holder(name, p384(), signer, ca=False, extensions=extensions, end=self.end, serial=1)
        # AMD's have the serial number 0, which `cryptography` does not write.
        body = leaf.certificate.tbs_certificate_bytes
        rest = parser.parse(leaf.der)[4][len(body) :]
        body = body.replace(b"\x02\x01\x02\x02\x01\x01", b"\x02\x01\x02\x02\x01\x00", 1)
        signature = parser.emit(0, 0, 3, b"\0" + signer.key.sign(body, _PSS, hashes.SHA384()))
        self.key, self.der = leaf.key, sequence(body, rest[: parser.peek(rest)], signature)

    def tcb(self, snp):
        return bytes([2, 3, 1, snp, 0, 0, 0, 213] if self.turin else [3, 1, 0, 0, 0, 0, snp, 213])

    def report(self, data=bytes(64), vmpl=0):
        fields = {0: struct.pack("<IIQ", self.version, 0, self.policy), 0x30: struct.pack("<II", vmpl, 1)}
        fields |= dict.fromkeys((0x38, 0x180, 0x1E0, 0x1F0), self.tcb(self.snp))
        fields |= {0x48: bytes([self.vlek << 2]), 0x50: data, 0x90: self.measurement, 0xC0: b"\x33" * 32}
        fields |= {0x188: bytes([0x1A if self.turin else 0x19]) * (self.version > 2)}
        signed = placed(0x2A0, fields | {0x1A0: b"" if self.masked else self.chip} | self.changes)
        return signed + raw_signature(self.key, signed, 72, "little").ljust(512, b"\0")

    def table(self):
        """As a host gives it: even with the maker's root, which proves nothing."""
        certificates = [self.der, self.maker.signer.der, self.maker.root.der] * self.supplies
        head, at = b"", 24 * (len(certificates) + 1)
        for each in certificates:
            head += b"\x63" * 16 + struct.pack("<II", at, len(each))
            at += len(each)
        return (head + bytes(24) + b"".join(certificates)).ljust(4096, b"\0") * self.supplies


class Intel:
    """Its TCB info rates the levels 5, 4, 3 and 2, and no lower one."""

    STATUSES = ((5, "UpToDate"), (4, "SWHardeningNeeded"), (3, "OutOfDate"), (2, "Revoked"))
    FMSPC, SIGNER = "00906ED50000", b"\x8c" * 32

    def __init__(self, kind):
        self.kind, self.measurement = kind, GOOD[: 48 if kind == "tdx" else 32].hex()
        self.root = Holder("Test SGX Root CA", p256())
        self.platforms = Holder("Test SGX PCK Platform CA", p256(), self.root)
        self.signer = Holder("Test SGX TCB Signing", p256(), self.root, ca=False)

    def documents(self, end=END, fmspc=FMSPC):
        tdx, day = self.kind == "tdx", "2020-01-01T00:00:00Z"
        dates = {"issueDate": day, "nextUpdate": f"{end:%Y-%m-%dT%H:%M:%SZ}", "tcbEvaluationDataNumber": 17}
        parts = ["sgxtcbcomponents", *["tdxtcbcomponents"] * tdx]
        levels = [
            {"tcb": {part: [{"svn": 0}] * 16 for part in parts} | {"pcesvn": level}, "tcbDate": day}
            | {"tcbStatus": status, "advisoryIDs": ["INTEL-SA-00615"] * (level < 5)}
            for level, status in self.STATUSES
        ]
        module = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
        info = {"id": self.kind.upper(), "version": 3, **dates, "fmspc": fmspc, "pceId": "0000", "tcbType": 0}
        info |= {"tcbLevels": levels} | ({"tdxModule": module} if tdx else {})
        identity = {"id": "TD_QE" if tdx else "QE", "version": 2, **dates, "mrsigner": self.SIGNER.hex()}
        identity |= {"miscselect": "00" * 4, "miscselectMask": "FF" * 4, "isvprodid": 0}
        identity |= {"attributes": "00" * 16, "attributesMask": "00" * 16}
        identity["tcbLevels"] = [{"tcb": {"isvsvn": 0}, "tcbDate": day, "tcbStatus": "UpToDate"}]
        texts = [json.dumps(each, separators=(",", ":")) for each in (info, identity)]
        return [(text, raw_signature(self.signer.key, text.encode(), 32).hex()) for text in texts]

    def collateral(self, *revoked, changes=(), **options):
        fields = {"root_ca_crl": self.root.crl().hex(), "pck_crl": self.platforms.crl(*revoked).hex()}
        fields["pck_crl_issuer_chain"] = (self.platforms.pem + self.root.pem).decode()
        for key, (text, signature) in zip(
            ("tcb_info", "qe_identity"), self.documents(**options), strict=True
        ):
            fields |= {key: text, f"{key}_signature": signature}
            fields[f"{key}_issuer_chain"] = (self.signer.pem + self.root.pem).decode()
        return json.dumps(fields | dict(changes)).encode()

    def trust(self):
        return [self.collateral(), self.root.pem]

    def machine(self, **options):
        return IntelMachine(self, **options)


@dataclass
class IntelMachine:
    maker: Intel
    measurement: bytes = GOOD
    debug: bool = False
    level: int = 5
    version: int = 4  # Of a TDX quote.
    attributes: int = 1 << 28  # SEPT_VE_DISABLE
    kernel: bytes = b"\x44" * 48
    carries: bool = True

    def __post_init__(self):
        def entry(arc, value):
            return sequence(core.ObjectIdentifier(f"1.2.840.113741.1.13.1.{arc}").dump(), value)

        def octets(arc, value):
            return entry(arc, core.OctetString(value).dump())

        self.kind, self.key = self.maker.kind, p256()
        tcb = sequence(entry("2.17", core.Integer(self.level).dump()), octets("2.18", bytes(16)))
        model = octets(3, bytes(2)), octets(4, bytes.fromhex(Intel.FMSPC)), entry(5, b"\x0a\x01\x00")
        extensions = {"1.2.840.113741.1.13.1": sequence(octets(1, os.urandom(16)), entry(2, tcb), *model)}
        self.pck = Holder("Test SGX PCK", p256(), self.maker.platforms, ca=False, extensions=extensions)
        self.chain = self.pck.pem + self.maker.platforms.pem + self.maker.root.pem

    def signed(self, data=bytes(64)):
        vendor = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
        if self.kind == "sgx":
            body = placed(384, {48: bytes([5 | self.debug << 1]), 64: self.measurement[:32], 320: data})
            return struct.pack("<HHI4x16s20x", 3, 2, 0, vendor) + body
        attributes = (self.attributes | self.debug).to_bytes(8, "little")
        body = placed(584, {120: attributes, 136: self.measurement, 376: self.kernel, 520: data})
        if self.version == 5:
            body = struct.pack("<HI", 3, 648) + body + bytes(64)
        return struct.pack("<HHI4x16s20x", self.version, 2, 0x81, vendor) + body

    def report(self, data=bytes(64)):
        def certification(kind, body):
            return struct.pack("<HI", kind, len(body)) + body

        numbers, extra = self.key.public_key().public_numbers(), bytes(range(32))
        public = numbers.x.to_bytes(32) + numbers.y.to_bytes(32)
        enclave = placed(384, {128: Intel.SIGNER, 320: hashlib.sha256(public + extra).digest()})
        proof = enclave + raw_signature(self.pck.key, enclave, 32) + struct.pack("<H", 32) + extra
        proof += certification(5, self.chain + b"\0") if self.carries else certification(3, bytes(404))
        proof = certification(6, proof) if self.kind == "tdx" else proof
        proof = raw_signature(self.key, self.signed(data), 32) + public + proof
        return self.signed(data) + struct.pack("<I", len(proof)) + proof


def gpu_record(values):
    return b"".join(struct.pack("<BBHBH", at + 1, 1, 51, 1, 48) + each for at, each in enumerate(values))


class Nvidia:
    kind, VALUES = "nvidia", tuple(bytes([at]) * 48 for at in range(64))
    measurement = hashlib.sha384(gpu_record(VALUES)).hexdigest()

    def __init__(self):
        self.root = Holder("Test Device Identity CA", p384())
        self.model = Holder("Test GH100 Identity", p384(), self.root)
        self.factory = Holder("Test GH100 Provisioner", p384(), self.model)
        self.rim_root = Holder("Test CoRIM Root", p384())

    def trust(self):
        return [self.root.pem]

    def machine(self, **options):
        return Gpu(self, **options)

    def rim(self, version, active, end=END):
        """Each active measurement may be one of two values."""
        import signxml  # Here, since `make lowest` imports this file without the extra.
        from lxml import etree

        resources = "".join(
            f'<Resource index="{at}" active="{at in active}" h:Hash0="{"ee" * 48}" '
            f'h:Hash1="{(each * (at in active)).hex()}"/>'
            for at, each in enumerate(self.VALUES[:40])
        )
        document = etree.fromstring(
            '<SoftwareIdentity xmlns="http://standards.iso.org/iso/19770/-2/2015/schema.xsd" '
            f'xmlns:h="http://www.w3.org/2001/04/xmlenc#sha384"><Meta colloquialVersion="{version}"/>'
            f"<Payload>{resources}</Payload></SoftwareIdentity>"
        )
        holder = Holder("Test RIM signer", p384(), self.rim_root, ca=False, end=end)
        signer = signxml.XMLSigner(signature_algorithm="ecdsa-sha384", digest_algorithm="sha384")
        chain = [holder.certificate, self.rim_root.certificate]
        return etree.tostring(signer.sign(document, key=holder.key, cert=chain))


@dataclass
class Gpu:
    maker: Nvidia
    values: tuple = Nvidia.VALUES
    driver: str = "550.90.07"
    fields: dict = field(default_factory=dict)

    def __post_init__(self):
        maker = self.maker
        rom = Holder("Test GH100 BROM", p384(), maker.factory)
        dice = {"2.23.133.5.4.1": sequence(core.OctetString(b"\xf5" * 48).dump())}
        self.leaf = Holder("Test GH100 FMC LF", p384(), rom, ca=False, extensions=dice)
        self.holders = self.leaf, rom, maker.factory, maker.model, maker.root
        self.chain = b"".join(each.pem for each in self.holders)

    def report(self, nonce=bytes(32)):
        fields = {6: bytes.fromhex("009f009601000000"), 3: self.driver.encode() + b"\0", 20: b"\xf5" * 48}
        fields |= {99: b"of a later driver"} | self.fields
        opaque = b"".join(struct.pack("<HH", key, len(each)) + each for key, each in fields.items())
        record = gpu_record(self.values)
        signed = b"\x11\xe0\x01\xff" + nonce + b"\0\x11\x60\0\0" + bytes([len(self.values)])
        signed += (
            len(record).to_bytes(3, "little") + record + bytes(32) + struct.pack("<H", len(opaque)) + opaque
        )
        return signed + raw_signature(self.leaf.key, signed, 48)


AMD, TDX, SGX, NVIDIA = Amd(), Intel("tdx"), Intel("sgx"), Nvidia()
