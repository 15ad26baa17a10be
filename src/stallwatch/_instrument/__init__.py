"""`instrument()`: one call that lets every run hear the libraries that its agent uses."""

from collections.abc import Callable

__all__ = ["instrument"]


def instrument() -> Callable[[], None]:
    """Report the work of HTTP clients, threads, processes and frameworks to the run that does it.

    Call it once, at start-up. It covers the whole process, whether a library is imported before
    or after, and imports none. Calling it again changes nothing. Gives a function that undoes it.
    """
    # Not at the top, so that a program which never calls this never loads wrapt.
    from stallwatch._instrument.installation import install

    return install()
