"""Atomic writes, locks, tensor files and format versions."""
