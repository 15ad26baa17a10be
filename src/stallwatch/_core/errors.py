"""Exceptions that carry nothing but a message."""


class ConfigError(ValueError):
    """A setting, a limit or a config file cannot be used. The message says where and why."""


class Interrupted(BaseException):
    """Raised inside an agent whose run has been stopped.

    It is a `BaseException` so that an agent's `except Exception: retry` lets it through.
    """
