"""Downsample a large table, and prove the sample before publishing it."""

from __future__ import annotations

from importlib import import_module

__version__ = "0.1.0"
