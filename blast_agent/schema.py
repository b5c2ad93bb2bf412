"""The base class of validated settings and records, and field types for user input."""

import re
import unicodedata
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from blast_agent.errors import BlastError, unknown

MAX_COUNT = 1_000_000_000
_MAX_NAME_LENGTH = 200
_UNPRINTABLE = ("Cc", "Cs")  # Unicode's categories for control characters and surrogates

_COUNT = re.compile(
    r"""
    (?P<number>
        \d{1,3}(?:,\d{3})+                          # 100,000
      | \d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?      # 100000, 100_000, 1.5, 1e5
    )
    [ ]?
    (?P<suffix>[km]?)
    """,
    re.VERBOSE,
)
_AMBIGUOUS_COUNT = re.compile(r"\d{1,3}\.\d{3}")  # 100.000 is a hundred, or a hundred thousand
_MULTIPLIERS = {"": 1, "k": 1000, "m": 1_000_000}


def parse_count(value: Any) -> Any:
    """Read text such as `100000`, `1e5` or `100k`. Numbers pass through, for pydantic to check."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    match = _COUNT.fullmatch(value.strip().lower())
    if not match or _AMBIGUOUS_COUNT.fullmatch(match[0]):
        raise ValueError(f"{value!r} is not a count such as 100000, 1e5 or 100k")
    number = Decimal(match["number"].replace(",", ""))
    return number * _MULTIPLIERS[match["suffix"]]


def _check_task_name(value: str) -> str:
    unprintable = any(unicodedata.category(character) in _UNPRINTABLE for character in value)
    if unprintable or not value.strip() or len(value) > _MAX_NAME_LENGTH:
        raise ValueError(f"a task name is 1 to {_MAX_NAME_LENGTH} printable characters")
    return value


def _lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Count = Annotated[int, Field(ge=0, le=MAX_COUNT), BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_COUNT), BeforeValidator(parse_count)]
TaskName = Annotated[str, AfterValidator(_check_task_name)]
Lowercase = BeforeValidator(_lowercase)


class Schema(BaseModel):
    """A frozen pydantic model that refuses unknown keys, infinities and NaN."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate user input; the first fault becomes a `BlastError` that names its key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise BlastError(_describe_first_fault(error)) from None

    def updated(self, **changes: Any) -> Self:
        """A validated copy with the `changes` that are not None."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.parse(fields | given(changes))


def _describe_first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] not in ("value_error", "missing"):  # pydantic's messages omit the value
        message = message.replace("Input should", "should")
        message = f"{message}, not {fault['input']!r}"
    # Positions in a list are counted from 1.
    path = [str(part + 1) if isinstance(part, int) else part for part in fault["loc"]]
    location = ".".join(path)
    return f"{location}: {message}" if location else message


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are not None."""
    return {key: value for key, value in options.items() if value is not None}


def is_unset(value: Any) -> bool:
    """For fields that a dump leaves out while they are empty."""
    return not value
