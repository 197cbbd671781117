"""Imports that need more than torch and numpy."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(feature: str, extra: str) -> Iterator[None]:
    """Turns a missing library into a message that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"{feature} needs {library}: pip install 'hopgt[{extra}]'", name=error.name
        ) from None
