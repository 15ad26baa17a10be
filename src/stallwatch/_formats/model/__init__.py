"""What a request to a model looks like, and what its reply shows. Nothing here does I/O."""

from stallwatch._formats.model.rate_limits import retry_after
from stallwatch._formats.model.reader import ReplyReader
from stallwatch._formats.model.request import ModelRequest, read_request

__all__ = ["ModelRequest", "ReplyReader", "read_request", "retry_after"]
