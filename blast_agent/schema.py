"""The base of every validated description, and the field types that people type by hand."""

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
_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?) ?([km]?)")


def parse_count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    match = _COUNT.fullmatch(value.strip().lower())
    if not match or re.fullmatch(r"\d{1,3}\.\d{3}", match[0]):  # 100.000 reads two ways
        raise ValueError(f"{value!r} is not a count such as 100000, 1e5 or 100k")
    return Decimal(match[1].replace(",", "")) * {"": 1, "k": 1000, "m": 1_000_000}[match[2]]


def _name(value: str) -> str:
    controls = any(unicodedata.category(character) in ("Cc", "Cs") for character in value)
    if controls or not value.strip() or len(value) > 200:
        raise ValueError("a task name is 1 to 200 printable characters")
    return value


Count = Annotated[int, Field(ge=0, le=MAX_COUNT), BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_COUNT), BeforeValidator(parse_count)]
TaskName = Annotated[str, AfterValidator(_name)]
Lowercase = BeforeValidator(
    lambda value: value.strip().lower() if isinstance(value, str) else value
)


class Schema(BaseModel):
    """Frozen, and strict about keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate user input; the first fault becomes a `BlastError` that names its key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(str(p + 1) if isinstance(p, int) else p for p in fault["loc"])
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] not in ("value_error", "missing"):
                message = f"{message.replace('Input should', 'should')}, not {fault['input']!r}"
            raise BlastError(f"{where}: {message}" if where else message) from None

    def updated(self, **changes: Any) -> Self:
        """A validated copy with the `changes` that are not None."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return self.parse(fields | given(changes))


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}
