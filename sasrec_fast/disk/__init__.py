"""Atomic writes, tensor files and format versions."""
