"""Arguments that several commands share, and flags that are made from the settings."""

import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from blast_agent.errors import BlastError

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

Command = Callable[..., None]

Folder = Annotated[Path, Argument(metavar="DIR", help="The run folder.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
EnvFactory = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="Makes a task's environment from its task_params."),
]
PolicyId = Annotated[int | None, Option("--policy", metavar="ID", help="An earlier policy.")]


def flag(name: str, field: FieldInfo, panel: str, extra_help: str = "") -> inspect.Parameter:
    """A field of a schema as a flag. Its value stays text, for the schema to check."""
    default = field.default
    shown = ",".join(default) if isinstance(default, tuple) else default
    option = Option(
        help=f"{field.description}{extra_help}",
        metavar=None if isinstance(default, bool) else "VALUE",
        rich_help_panel=panel,
        show_default=False if shown is None or isinstance(default, bool) else str(shown),
    )
    kind = bool | None if isinstance(default, bool) else str | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def setting_flags(
    only: Iterable[str] | None = None, without: Iterable[str] = ()
) -> list[inspect.Parameter]:
    from blast_agent.settings import Settings

    fields, left_out = Settings.model_fields, set(without)
    return [flag(name, fields[name], "Memory") for name in only or fields if name not in left_out]


def training_flags(without: Iterable[str]) -> list[inspect.Parameter]:
    """The settings that can still be changed after a task is consolidated."""
    from blast_agent.settings import ConsolidationSettings

    return setting_flags(without=[*ConsolidationSettings.model_fields, *without])


def with_flags(command: Command, flags: list[inspect.Parameter]) -> Command:
    """`command`, whose `**flags` become these flags. It is passed only those that were given."""
    names = {parameter.name for parameter in flags}

    def call(**arguments: Any) -> None:
        command(**{k: v for k, v in arguments.items() if k not in names or v is not None})

    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD] + flags
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    call.__doc__ = command.__doc__
    return call


def parsed_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given as flags, checked and as their proper types."""
    from blast_agent.settings import Settings

    if "heuristics" in flags:
        flags = flags | {"heuristics": listed(flags["heuristics"])}
    settings = Settings().updated(**flags)
    return {name: getattr(settings, name) for name in flags}


def listed(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def counts(flag: str, text: str | None) -> list[str] | None:
    """A list of numbers, unless its commas could also be one number's."""
    if text and re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        raise BlastError(
            f"{flag} {text} reads two ways: write {text.replace(',', '')} for one number, "
            f"or '{text.replace(',', ', ')}' for several"
        )
    return listed(text)
