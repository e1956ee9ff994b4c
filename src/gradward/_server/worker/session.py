"""A worker's calls to the server, with their retries, attestation and certificate renewal."""

import contextlib
import logging
import os
import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import torch

from gradward._base.errors import ConfigError, GradwardError, QuorumError, RefusedError, WorkerLostError
from gradward._base.text import printable
from gradward._core import PrivacyAccount
from gradward._server.attestation.policy import Attester
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.tensors import TensorWriter, chunks
from gradward._server.secure_aggregation.masker import Masker, Submission
from gradward._server.worker.client import Client, LinkError

_SHORT_CALL, _LEAVE_SECONDS = 60.0, 2.0
_LAST_STEP_TIMEOUT = 300.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_QUIET_SECONDS, _WARN_EVERY = 3.0, 60.0
_LOG = logging.getLogger("gradward")
_JITTER = random.SystemRandom()  # The module's own generator is the training script's.


@dataclass(frozen=True)
class Position:
    """Which of the server's models the worker holds."""

    run: str | None = None
    step: int = 0
    finished: bool = False
    local_steps: int = 1
    steps: int = 0
    seed: int | None = None  # For its forward passes, if the server replays them.


class Session:
    """Exchanges a worker's gradient for the server's next model, and retries until a timeout."""

    def __init__(
        self,
        client: Client,
        schema: ModelSchema,
        masker: Masker,
        timeout: float,
        account: PrivacyAccount | None,
        attester_for: Callable[[str], Attester],
    ) -> None:
        self._masker, self.account, self._attester_for = masker, account, attester_for
        self._client, self._schema, self._timeout = client, schema, timeout
        self._process, self._pid = secrets.randbits(62), os.getpid()
        self._renew_at = self._warn_at = self._diagnose_at = 0.0
        self.position, self.outcome = Position(), "none"

    def exchange(self, tensors: Sequence[torch.Tensor] | None, loss: float | None = None) -> None:
        """Send a gradient, if there is one, and load the server's next model.

        The same bytes are sent again after a broken call. The server counts them once, or calls them stale.
        """
        submission = None if tensors is None else self._masker.wrap(tensors, loss)
        now, pause, to_attest, owes_key = time.monotonic(), _FIRST_PAUSE, None, False
        deadline, self._warn_at, self.outcome = now + self._timeout, now + _QUIET_SECONDS, "none"
        self._diagnose_at = now + (_QUIET_SECONDS if self.position.run else 0)
        trouble: GradwardError = QuorumError(f"The server at {self._client.address} did not close the step.")
        while (left := deadline - time.monotonic()) > 0:
            try:
                if to_attest:
                    self._attest(to_attest, min(left, _SHORT_CALL))
                    to_attest = None
                self._renew(min(left, _SHORT_CALL))
                if owes_key:
                    self._send_key(min(left, _SHORT_CALL))
                    owes_key = False
                if (waiting := self._try(submission if self.outcome == "none" else None, left)) is None:
                    return
                if waiting:
                    trouble = self._warn(QuorumError(waiting))
                continue
            except RefusedError as error:
                if error.reason == "blueprint":
                    raise self._other_model(min(left, _SHORT_CALL)) from None
                if error.reason not in ("attest", "card", "busy"):
                    raise
                if error.reason == "card":
                    self._masker.begin(str(error))
                    if not owes_key:
                        owes_key = True
                        continue
                if error.reason == "attest" and not to_attest:
                    to_attest = str(error)
                    continue
                said = str(error) if error.reason == "busy" else "It keeps asking for the same proof."
                trouble = self._warn(
                    WorkerLostError(f"The server at {self._client.address} does not take this worker. {said}")
                )
            except LinkError as error:
                if self.position.step + 1 == self.position.steps:  # It has most likely finished without us.
                    deadline = min(deadline, time.monotonic() + _LAST_STEP_TIMEOUT)
                if time.monotonic() < deadline or not isinstance(trouble, QuorumError):
                    trouble = self._warn(self._lost(self._cause(error)))
            time.sleep(min(pause * _JITTER.uniform(0.5, 1), left))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise type(trouble)(f"Gave up after {round(deadline - now, 3):g} s: see timeout=. {trouble}")

    def leave(self) -> None:
        if os.getpid() == self._pid:  # Not a DataLoader's fork.
            with contextlib.suppress(GradwardError, LinkError):
                self._client.ask(_LEAVE_SECONDS, op="leave")
            self._client.close()

    def _try(self, submission: Submission | None, left: float) -> str | None:
        """None once the model is loaded. Otherwise what holds the step up, if anything."""
        schema, upload = self._schema, chunks(submission.body if submission else ())
        with self._client.call(left, upload, **self._fields(submission)) as (header, body):
            if submission is not None:
                self.outcome = header.need("outcome", str)
            if header.get("waiting", bool):
                return printable(header.get("trouble", str) or "")
            kinds = ("trained", "buffer", "frozen") if header.need("whole", bool) else ("trained", "buffer")
            writer = TensorWriter(schema.tensors(*kinds))
            for chunk in body:
                writer.feed(chunk)
        if writer.left:  # The step closed while the model was on its way.
            return ""
        if failure := header.get("failure", str):
            _LOG.error("gradward: The server says that the job has failed. %s", printable(failure))
        self._masker.accept_assignment(header)
        self.position = Position(
            header.need("run", str),
            header.need("step", int),
            header.need("finished", bool),
            header.need("local_steps", int),
            header.need("steps", int),
            header.get("seed", int),
        )
        return None

    def _fields(self, submission: Submission | None) -> dict[str, object]:
        at, masker = self.position, self._masker
        fields: dict[str, object] = {"op": "exchange", "blueprint": self._schema.digest}
        fields |= {"run": at.run, "process": self._process}
        if submission is not None:
            fields |= {"step": at.step, **submission.fields}
        if masker.least is not None:
            fields["secure_groups"] = masker.least
        if (signed_key := masker.signed_key(self._client.credentials)) is not None:
            fields["card"] = signed_key.digest
        if self.account is not None:
            fields["privacy"] = self.account.claim()
        return fields

    def _send_key(self, timeout: float) -> None:
        if (signed_key := self._masker.signed_key(self._client.credentials)) is not None:
            self._client.ask(timeout, op="card", run=self._masker.run, card=asdict(signed_key))

    def _attest(self, kind: str, timeout: float) -> None:
        client, attester = self._client, self._attester_for(kind)
        challenge = client.ask(timeout, op="challenge", offer=attester.offer())[0].need("challenge", dict)
        client.ask(timeout, op="attest", evidence=attester.answer(challenge, client.credentials.identity.der))

    def _renew(self, timeout: float) -> None:
        client = self._client
        client.use(client.credentials.refreshed())
        if not client.credentials.due() or time.monotonic() < self._renew_at:
            return
        identity = client.credentials.identity
        try:
            chain = client.ask(timeout, op="renew")[0].need("chain", str)
            client.use(client.credentials.renewed(chain.encode()))
        except RefusedError as error:
            if error.reason not in ("no_authority", "too_early", "not_renewed", "bad_renewal"):
                raise
            self._renew_at = (
                time.monotonic() + (identity.not_after - identity.not_before).total_seconds() / 30
            )
            _LOG.warning(
                "gradward: The certificate of %r ends at %s UTC. %s Renew it with `gradward ca renew`: the "
                "new file is picked up as the job runs.",
                identity.name,
                f"{identity.not_after:%Y-%m-%d %H:%M}",
                error,
            )

    def _other_model(self, timeout: float) -> ConfigError:
        try:
            difference = self._schema.difference(self._client.ask(timeout, op="blueprint")[1], "the server's")
        except LinkError:
            difference = "the names, shapes or types of its tensors differ"
        return ConfigError(f"This model is not the server's: {difference}. Build both with the same code.")

    def _cause(self, error: LinkError) -> str:
        """A fault in the certificates ends a worker that has never joined. Others wait for a repair."""
        if time.monotonic() >= self._diagnose_at:
            self._diagnose_at = time.monotonic() + (_WARN_EVERY if self.position.run else 0)
            if (fault := self._client.tls_fault()) is not None:
                if self.position.run is None:
                    raise fault
                self._warn_at = 0
                return str(fault).rstrip(".")
        return str(error).rstrip(".")

    def _lost(self, cause: str) -> WorkerLostError:
        at = self.position
        ended = f" It was at step {at.step:,} of {at.steps:,}, and may have finished." * bool(at.run)
        return WorkerLostError(
            f"The server at {self._client.address} does not answer: {cause}.{ended} Check that it runs, and "
            "that its listen address and the firewall let this machine in."
        )

    def _warn(self, trouble: GradwardError) -> GradwardError:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARN_EVERY
            _LOG.warning("gradward: Waiting. %s", trouble)
        return trouble
