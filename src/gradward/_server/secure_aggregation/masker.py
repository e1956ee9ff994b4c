"""The worker's side of secure aggregation. It checks everything that the server tells it."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from gradward._base.errors import ConfigError, RefusedError
from gradward._base.events import OnceLogger
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.trust import Trust
from gradward._server.protocol.job_spec import LEAST_SIZE, MOST_SIZE
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import sha256_of
from gradward._server.protocol.wire import Header, malformed, unmasked
from gradward._server.secure_aggregation.fixed_point import (
    MOST_EXPONENT,
    buffer_change,
    encode,
    flattened,
    sizes_of,
    widened,
)
from gradward._server.secure_aggregation.keys import KeyVerifier, MaskKey, SignedKey
from gradward._server.secure_aggregation.ledger import FILE, Ledger, sketch_of

WITHHELD = {
    "not_finite": "its gradient or a buffer is not finite",
    "repeat": "another group has had this model or this gradient from it, or it has sent one in this step",
    "cards": "it does not accept the key of a member of its group",
}
_LOG = logging.getLogger("gradward")


@dataclass(frozen=True)
class Submission:
    """The header fields and body of one step's upload. After a broken call the same bytes are sent again."""

    fields: Mapping[str, object]
    body: Sequence[torch.Tensor] = ()


@dataclass(frozen=True)
class _Assignment:
    """The group that a worker masks for in one step, and the model that it was sent."""

    step: int
    signed_keys: Mapping[str, SignedKey]
    exponents: list[int]
    model: str  # Masks cancel only among those that were sent the same model.
    weights: bytes  # The same without the buffers, which can change while the gradient does not.
    buffers: list[torch.Tensor] = field(repr=False)


class Masker:
    """Turns a worker's gradient into a submission, which is masked if the job has secure aggregation.

    `least` is the smallest group that this worker accepts. With None it does as the server says.
    """

    def __init__(self, schema: ModelSchema, least: int | None) -> None:
        self._schema, self.least = schema, least
        self._masked = least is not None
        self.run: str | None = None
        self._key, self._last_step = MaskKey(), -1
        self._signed: tuple[Credentials, SignedKey, KeyVerifier] | None = None
        self._assignment: _Assignment | None = None
        self._frozen = b""
        self._ledger: Ledger | None = None
        self._job: str | None = None  # The first that it is told of: a server cannot reset it by a new one.
        self._warn_once = OnceLogger(" This is said once.")

    def begin(self, run: str) -> None:
        """Steps repeat after the server's restart, so each of its runs gets a key of its own."""
        if run != self.run:
            self.run, self._key, self._last_step = run, MaskKey(), -1
            self._signed = self._assignment = None

    def signed_key(self, credentials: Credentials) -> SignedKey | None:
        """None until a server has asked for one."""
        if self.run is not None and (self._signed is None or self._signed[0] is not credentials):
            signed_key = SignedKey.sign(credentials, self.run, self._key.public)
            verifier = KeyVerifier(credentials.ca_pem, self._trust(credentials).check)
            self._signed = credentials, signed_key, verifier
        return None if self._signed is None else self._signed[1]

    def accept_assignment(self, header: Header) -> None:
        """Read this step's group from `header`, once the model that came with it is loaded."""
        self._assignment, schema, masking = None, self._schema, header.get("masking", dict)
        if masking is None:
            if self.least is not None:
                raise unmasked(self.least, None)
            if self._masked:
                _LOG.warning("gradward: The server no longer asks for masks, and now SEES EVERY GRADIENT.")
            self._masked = False
            return
        self._masked = True
        if header.need("whole", bool):
            self._frozen = sha256_of(schema.tensors("frozen")).digest()
        if (group := masking.get("group")) is not None:
            signed_keys, exponents = self._signed_keys(group), self._exponents(masking)
            if self._job is None:
                self._job = str(masking.get("job", ""))
            digest = sha256_of(schema.tensors("trained"))
            weights = hashlib.sha256(self._frozen + digest.digest() + ascii(self._job).encode()).digest()
            model = (self._frozen + sha256_of(schema.tensors("buffer"), digest).digest()).hex()
            buffers = list(map(widened, schema.tensors("buffer")))
            self._assignment = _Assignment(
                header.need("step", int), signed_keys, exponents, model, weights, buffers
            )

    def wrap(self, tensors: Sequence[torch.Tensor], loss: float | None) -> Submission | None:
        """`tensors` is the gradient's tensors, and then the buffers. None if it has no group in this step."""
        if not self._masked:
            return Submission({"bytes": self._schema.submission_bytes, "loss": loss}, tensors)
        if (assignment := self._assignment) is None or self._signed is None:
            return None
        # The masks would be the same, and two gradients could be subtracted.
        if assignment.step <= self._last_step:
            return self._withhold("repeat")
        self._last_step, count = assignment.step, len(self._schema.sizes)
        try:
            group = self._keys(assignment, self._signed[0], self._signed[2])
        except RefusedError as error:
            return self._withhold("cards", f" {error}")
        gradient = list(map(flattened, tensors[:count]))
        changes = map(buffer_change, tensors[count:], assignment.buffers)
        if (encoded := encode([*gradient, *changes], assignment.exponents, len(group), loss)) is None:
            return self._withhold("not_finite")
        sketch, ledger = sketch_of(gradient), self._open_ledger(self._signed[0])
        if (conflict := ledger.claim(assignment.weights, sketch, tuple(sorted(group)))) is not None:
            submission = self._withhold("repeat")
            # A server that names no job is too old to know that field.
            return Submission({**submission.fields, "sent_to": asdict(conflict)}) if self._job else submission
        if sketch.any() and not encoded.words[: sum(map(len, gradient))].any():
            encoded.words[0] = 1  # The range must fall for this gradient. For true zeros it stays.
        if encoded.clipped:
            self._warn_once(
                "clipped", f"At step {assignment.step}, values beyond the masks' range were clipped to it."
            )
        context = [self.run, assignment.step, self._schema.digest, assignment.model, assignment.exponents]
        self._key.mask(encoded.words, self._signed[0].identity.name, group, context)
        return Submission({"bytes": encoded.words.nbytes}, [torch.from_numpy(encoded.words.view("u1"))])

    def _signed_keys(self, group: object) -> dict[str, SignedKey]:
        if not isinstance(group, dict) or len(group) >= 2 * MOST_SIZE:
            raise malformed(f"a group is an object with fewer than {2 * MOST_SIZE} signed keys")
        if len(group) < (least := self.least or LEAST_SIZE):
            raise unmasked(least, len(group))
        return {name: SignedKey.read(signed_key) for name, signed_key in group.items()}

    def _exponents(self, masking: Mapping[str, Any]) -> list[int]:
        found, count = masking.get("exponents"), len(sizes_of(self._schema))
        if not isinstance(found, list) or len(found) != count:
            raise malformed(f"there must be {count:,} exponents")
        if not all(type(each) is int and abs(each) <= MOST_EXPONENT for each in found):
            raise malformed("an exponent is out of range")
        return found

    def _keys(
        self, assignment: _Assignment, credentials: Credentials, verifier: KeyVerifier
    ) -> dict[str, bytes]:
        own = credentials.identity
        listed = assignment.signed_keys.get(own.name)
        if listed is None or listed.key != self._key.public.hex():
            raise RefusedError("Its own key is not in the group. Does another process use its certificate?")
        keys, holders = {own.name: self._key.public}, {own.key_id}
        for name in assignment.signed_keys.keys() - {own.name}:
            identity, keys[name] = verifier.verify(assignment.signed_keys[name], name, str(self.run))
            # A certificate without a role could be the server's own.
            if identity.role is None and own.role is not None:
                raise RefusedError(f"The certificate of {name!r} does not say that it is a worker's.")
            if identity.key_id in holders:
                raise RefusedError(f"The certificate of {name!r} has the same key as another member's.")
            holders.add(identity.key_id)
        return keys

    def _open_ledger(self, credentials: Credentials) -> Ledger:
        if self._ledger is None:
            path = credentials.folder / FILE
            if not (lasts := os.access(path.parent, os.W_OK)):
                self._warn_once(
                    "ledger",
                    f"{path} cannot be written. So after a restart, this worker will not know which groups "
                    "have had its gradients, and must rely on its group and the server for that.",
                )
            self._ledger = Ledger(path if lasts else None)
        return self._ledger

    def _withhold(self, reason: str, more: str = "") -> Submission:
        """Send nothing. Zeros in its place would make the group's sum one of fewer gradients."""
        self._warn_once(
            reason, f"This worker sends nothing in step {self._last_step}: {WITHHELD[reason]}.{more}"
        )
        return Submission({"withheld": reason})

    def _trust(self, credentials: Credentials) -> Trust:
        try:
            return Trust(credentials.ca_pem, credentials.crl_path, credentials.chain_pem)
        except ConfigError as error:
            self._warn_once(
                "crl", f"The certificates in this worker's groups are not checked for revocation. {error}"
            )
            return Trust(credentials.ca_pem, None)
