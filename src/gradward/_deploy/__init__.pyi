from .checker.pipeline import check as check, run_checks as run_checks
from .checker.report import as_sarif as as_sarif
from .wireguard.hosts import read_hosts as read_hosts
from .wireguard.mesh import Mesh as Mesh, write_mesh as write_mesh
