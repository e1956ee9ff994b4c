from .attestation.confidential.inspection import inspect_evidence as inspect_evidence
from .attestation.measurement import is_shared as is_shared, measure as measure
from .attestation.messages import SELF_REPORTED as SELF_REPORTED, TPM as TPM
from .attestation.tpm.attester import describe_tpm as describe_tpm
from .config import read_config as read_config
from .flower.strategy import Guarded as Guarded
from .identity.authority import Authority as Authority
from .identity.certificates import parse_certificates as parse_certificates
from .identity.enrollment import (
    REQUEST as REQUEST,
    check_destination as check_destination,
    key_of_request as key_of_request,
    locate_certificate as locate_certificate,
    make_request as make_request,
    read_request as read_request,
)
from .identity.hsm import Token as Token
from .identity.identity import (
    ROLE_PREFIX as ROLE_PREFIX,
    Identity as Identity,
    certificate_fingerprint as certificate_fingerprint,
    format_utc as format_utc,
    key_id as key_id,
)
from .protocol.job_spec import (
    check_group_size as check_group_size,
    group_limits as group_limits,
    incompatible as incompatible,
    tolerance_and_quorum as tolerance_and_quorum,
)
from .protocol.wire import Header as Header
from .runtime.server import Server as Server
from .training.auditor import Auditor as Auditor
from .training.learner import Learner as Learner
from .worker.client import Client as Client, LinkError as LinkError
from .worker.link import connect as connect
