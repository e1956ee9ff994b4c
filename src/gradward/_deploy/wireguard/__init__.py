"""WireGuard between a job's hosts, for the encryption and the peer authentication that Gloo and NCCL lack.

This writes configuration and keys. It changes nothing on any host, and imports no torch.
"""

from gradward._deploy.wireguard.hosts import read_hosts
from gradward._deploy.wireguard.mesh import Mesh, write_mesh

__all__ = ["Mesh", "read_hosts", "write_mesh"]
