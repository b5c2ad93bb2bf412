"""Writes commands.md, settings.md and api.md from the code. `make docs` runs it."""

import inspect
import json
import re
from annotationlib import Format
from pathlib import Path

from griffe import Docstring
from typer.main import get_command

import blast_agent
from blast_agent.cli.app import build_app
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.learner_config import Learner
from blast_agent.selection.agent import Agent
from blast_agent.settings import Settings
from blast_agent.stream.definition import Stream, StreamTask

NOTICE = "<!-- Written by docs/write_reference.py. Change the code, and run `make docs`. -->"

COMMANDS_OPENING = """\
Results go to standard output, as JSON with `--json`. Any wait of over two seconds shows its
progress on standard error.

| Exit status | Meaning |
|---|---|
| 0 | The command succeeded. |
| 1 | `--min-retention` was not met, or background work of a `run` failed. |
| 2 | The input was bad, and one message names the cause. |
| 130, 143 | Ctrl-C or SIGTERM stopped it. |"""

SETTINGS_OPENING = """\
These names are keyword arguments of `BlastCallback` and of `Memory`'s methods, and keys of a
stream's `[memory]` table. They are also flags, with `-` for `_`. Where no default is listed, the
description gives it. [The method](method.md) explains what they act on.

`run`, `add`, `adapt` and the callback start from the defaults. `retrain`, `tune`, `eval` and
`Memory.policy()` start from the settings of the folder's latest run or callback, or of the `add`
that created it, and what you pass them applies to that call alone. A setting that the offline
learner could not follow, such as `restarts` with `iql`, is refused. In `compare`, it applies to the
methods that can follow it."""

API_OPENING = """\
Import these names from `blast_agent`, except for `MemoryPolicy`, which `Memory.policy()` returns,
and `Agent`, which [your own heuristics](tuning.md#your-own-heuristics-and-pruners) are given."""

# What users make or are given, each with the members that they use. None stands for all of them.
API = {
    blast_agent.BlastCallback: ["boundary"],
    blast_agent.Memory: None,
    MemoryPolicy: ["predict", "reset", "believed", "novelty", "for_task", "for_blend"],
    blast_agent.EnvDescription: ["make"],
    blast_agent.FastCrossQ: [],
    blast_agent.FastSAC: [],
    Agent: ["act", "q_values", "features"],
    blast_agent.compare: [],
    blast_agent.BlastError: [],
}
NOT_MADE_BY_USERS = (MemoryPolicy, Agent, blast_agent.BlastError)


def linked(text):
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)


def table(header, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(cell.split()) for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def shown(default):
    if default is None or default is False:
        return ""
    return f"`{json.dumps(default)}`"


def command_section(name):
    command = get_command(build_app(name)).commands[name]
    usage, rows, settings = f"blast-agent {name}", [], []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            metavar = parameter.metavar or parameter.name.upper()
            usage += f" {metavar}"
            rows.append([f"`{metavar.replace('|', '` or `')}`", "", parameter.help])
        elif parameter.rich_help_panel == "Memory":
            settings.append(f"`{parameter.opts[0]}`")
        else:
            flag = parameter.opts[0]
            if not parameter.is_flag:
                flag += f" {parameter.metavar or 'VALUE'}"
            rows.append([f"`{flag}`", shown(parameter.default), parameter.help])
    blocks = [f"## {name}", f"    {usage} [FLAGS]", command.help]
    blocks.append(table(["Argument", "Default", "Meaning"], rows))
    if settings:
        blocks.append(f"It also takes these [settings](settings.md): {', '.join(settings)}.")
    return blocks


def commands_page():
    blocks = ["# Commands", COMMANDS_OPENING]
    for name in get_command(build_app("")).commands:
        blocks += command_section(name)
    return blocks


def fields_table(schema, without=()):
    rows = []
    for name, field in schema.model_fields.items():
        if name not in without:
            default = None if field.is_required() else field.default
            rows.append([f"`{name}`", shown(default), field.description])
    return table(["Name", "Default", "Meaning"], rows)


def settings_page():
    return [
        "# Settings",
        "## Memory",
        SETTINGS_OPENING,
        fields_table(Settings),
        "## Stream",
        "These keys stand at the top of [a stream file](streams.md).",
        fields_table(Stream, without=("tasks", "learner", "memory")),
        "## Task",
        "These keys stand under each `[[tasks]]`, and override the stream's.",
        fields_table(StreamTask),
        "## Learner",
        "These keys stand under `[learner]`. Some defaults [depend on the algorithm]"
        "(streams.md#the-learner).",
        fields_table(Learner),
    ]


def call_of(name, function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"```python\n{name}{inspect.Signature(parameters).format(max_width=70)}\n```"


def docstring_blocks(owner):
    """Its text, its parameters and what it returns, by the kind of each."""
    blocks = {}
    for section in Docstring(inspect.getdoc(owner)).parse("sphinx", warnings=False):
        if section.kind == "parameters":
            rows = [[f"`{one.name}`", one.description] for one in section.value]
            blocks["parameters"] = table(["Argument", "Meaning"], rows)
        elif section.kind == "returns":
            blocks["returns"] = f"Returns: {section.value[0].description}"
        else:
            blocks["text"] = section.value
    return blocks


def api_page():
    blast_agent.EnvDescription.model_rebuild()  # it has no signature until it is first used
    blocks = ["# Python API", API_OPENING]
    for owner, members in API.items():
        blocks.append(f"## {owner.__name__}")
        if owner in NOT_MADE_BY_USERS:
            blocks.append(docstring_blocks(owner)["text"])
        else:
            blocks += [call_of(owner.__name__, owner), *docstring_blocks(owner).values()]
        if members is None:
            members = [name for name in dir(owner) if not name.startswith("_")]
        for name in members:
            member = getattr(owner, name)
            blocks.append(f"### {owner.__name__}.{name}")
            if callable(member):
                blocks.append(call_of(name, member))
            blocks += docstring_blocks(member).values()
    return blocks


def pages():
    """The text of each page, by its file's name."""
    blocks = {"commands.md": commands_page(), "settings.md": settings_page(), "api.md": api_page()}
    return {name: linked("\n\n".join([NOTICE, *page])) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
