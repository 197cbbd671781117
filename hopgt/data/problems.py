"""Collects what is wrong with a folder, so that one message can name it all."""

from collections.abc import Iterator
from contextlib import contextmanager

MOST_SHOWN = 20
OF_A_KIND = 3  # Rows that are named for one cause in one column.


class Problems:
    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, error: ValueError) -> None:
        self.found += str(error).splitlines()

    @contextmanager
    def noted(self) -> Iterator[None]:
        """A `ValueError` ends the block, and the reading goes on after it."""
        try:
            yield
        except ValueError as error:
            self.add(error)

    def check(self) -> None:
        lines = list(dict.fromkeys(self.found))
        if len(lines) > MOST_SHOWN:
            lines[MOST_SHOWN:] = [f"and {len(lines) - MOST_SHOWN} more problems"]
        if lines:
            raise ValueError("\n".join(lines))
