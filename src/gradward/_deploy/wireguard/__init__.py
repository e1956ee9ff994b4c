"""WireGuard between a job's hosts, for the encryption and the peer authentication that Gloo and NCCL lack.

This writes configuration and keys. It changes nothing on any host, and imports no torch.
"""
