"""The `stallwatch` command. Each module of `commands` is one of its commands."""

from stallwatch._cli.entry import main

__all__ = ["main"]
