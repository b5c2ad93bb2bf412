"""Task names, of which those that differ only in case or spaces are one."""

import unicodedata
from collections.abc import Collection, Iterable
from functools import cache
from itertools import count

_LONGEST_STEM = 180  # leaves room for a number within a task's name


@cache
def name_key(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def spelled_as(name: str, known: Iterable[str]) -> str:
    """The known name that `name` means, or else `name` without its outer spaces.

    An exact match wins, because an older folder may hold both spellings.
    """
    alike = [other for other in known if name_key(other) == name_key(name)]
    if name in alike:
        return name
    return alike[0] if alike else name.strip()


def unused_name(name: str, step: int, known: Collection[str]) -> str:
    """`NAME-STEP`, or the first such name after it that is free."""
    numbered = (f"{name[:_LONGEST_STEM]}-{number}" for number in count(step))
    return next(new for new in numbered if spelled_as(new, known) not in known)
