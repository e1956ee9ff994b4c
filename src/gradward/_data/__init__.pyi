from .images import MAX_PIXELS as MAX_PIXELS
from .intake.checked_dataset import CheckedDataset as CheckedDataset
from .intake.filtering import apply_exclusions as apply_exclusions
from .intake.sampler import KeyedSampler as KeyedSampler
from .intake.signed_folder import SignedFolder as SignedFolder
from .intake.specs import (
    ImageSpec as ImageSpec,
    LabelSpec as LabelSpec,
    TensorSpec as TensorSpec,
    TextSpec as TextSpec,
)
from .provenance.envelope import RejectedManifest as RejectedManifest
from .provenance.signing import sign_path as sign_path
from .provenance.verification import compare_manifests as compare_manifests, verify_path as verify_path
from .scanner.findings import (
    EXCLUDED_KINDS as EXCLUDED_KINDS,
    Finding as Finding,
    UsualKinds as UsualKinds,
    parse_kinds as parse_kinds,
)
from .scanner.pipeline import scan as scan
from .scanner.result import SCAN_FILES as SCAN_FILES, Scan as Scan
