"""Signed manifests of folders."""
