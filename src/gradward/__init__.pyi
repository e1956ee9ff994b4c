from ._base.errors import (
    ArtefactError as ArtefactError,
    ConfigError as ConfigError,
    GradwardError as GradwardError,
    QuorumError as QuorumError,
    RefusedError as RefusedError,
    WorkerLostError as WorkerLostError,
    WorkerNamedError as WorkerNamedError,
)
from ._base.events import Event as Event, Verdict as Verdict
from ._core import Guard as Guard, Rule as Rule, aggregate as aggregate, make_private as make_private
from ._deploy import check as check
from ._distributed import protect as protect, voting_group as voting_group
from ._server import connect as connect

__version__: str
