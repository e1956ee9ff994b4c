from .audit.files import log_name as log_name
from .audit.lines import WriterIdentity as WriterIdentity
from .audit.log import AuditLog as AuditLog
from .audit.results import Verification as Verification
from .audit.verification import verify as verify
from .live.addresses import is_host as is_host
from .live.dispatcher import Dispatcher as Dispatcher
from .live.job_state import step_scalars as step_scalars
from .live.listeners import (
    Listener as Listener,
    OnEvent as OnEvent,
    Prometheus as Prometheus,
    Syslog as Syslog,
    TensorBoard as TensorBoard,
    Webhook as Webhook,
    check_listeners as check_listeners,
)
from .live.receiver import RankInfo as RankInfo
from .report.writing import destination as destination, write_report as write_report
