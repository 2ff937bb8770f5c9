"""Atomic writes, locks and tensor files."""
