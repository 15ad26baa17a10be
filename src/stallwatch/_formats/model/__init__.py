"""What a request to a model looks like, and what its reply shows. Nothing here does I/O."""

from stallwatch._formats.model.paths import is_model_request
from stallwatch._formats.model.rate_limits import retry_after
from stallwatch._formats.model.reader import ReplyReader

__all__ = ["ReplyReader", "is_model_request", "retry_after"]
