"""Settings as dataclasses: one declaration gives the keyword, its check and its option."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from hopgt.checks import Checks

Names = tuple[str, ...]


def setting(default: Any, meaning: str, lowest: float = 0, highest: float = 2**31) -> Any:
    """A field of type bool, int, float, `int | None`, `Literal[...]` or `Names`."""
    return field(default=default, metadata={"meaning": meaning, "range": (lowest, highest)})


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        check = Checks("settings")
        for entry in fields(self):
            name, value, options = entry.name, getattr(self, entry.name), get_args(entry.type)
            if get_origin(entry.type) is Literal:
                if value not in options:
                    raise ValueError(check.message(name, f"to be one of {options}", repr(value)))
            elif entry.type == Names:
                if not isinstance(value, list | tuple) or not all(type(v) is str for v in value):
                    raise TypeError(check.message(name, "to be a list of names", repr(value)))
                vars(self)[name] = tuple(value)
            elif entry.type is bool:
                if not isinstance(value, bool):
                    raise TypeError(check.message(name, "to be True or False", repr(value)))
            elif entry.type is float:
                check.number(name, value, *entry.metadata["range"])
            elif value is not None or type(None) not in options:
                vars(self)[name] = check.integer(name, value, *entry.metadata["range"])


def redefault(parent: type[Settings], name: str, default: Any) -> Any:
    """The field `name` of `parent`, with another default."""
    return field(default=default, metadata=parent.__dataclass_fields__[name].metadata)
