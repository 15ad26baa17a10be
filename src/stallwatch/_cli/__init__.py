"""The `stallwatch` command. Each module of `commands` is one of its commands."""

from .entry import main

__all__ = ["main"]
