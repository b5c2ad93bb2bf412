"""CSV files, Parquet files and data frames, as named arrays."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blast_agent.data.loading import MAX_VALUES
from blast_agent.data.names import LABELS, listed, meaning_of, plain, wanted_names
from blast_agent.data.transitions import Array, each
from blast_agent.errors import BlastError, explained

SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
_VECTORS = ("observations", "next_observations", "actions")  # these may take several columns
_NUMBERED = re.compile(r"(?P<stem>.*?)[_./\[(]*(?P<number>\d+)[\])]?")
_LONGEST_HEADER = 2**16  # bytes that are searched for the separator
_LONGEST_CAUSE = 160  # characters; pyarrow quotes whole lines

Parts = dict[int | str | None, int]  # the position of each of a vector's columns, by its suffix


def read_table(source: Any, what: str) -> dict[str, Any]:
    """The known columns of a file or a data frame, with `obs_0`, `obs_1` and so on joined."""
    try:
        import pyarrow
    except ImportError:
        raise BlastError("CSV and Parquet need the `tables` extra: pip install pyarrow") from None
    try:
        table = _read_file(source) if isinstance(source, Path) else pyarrow.table(source)
        headers = table.column_names
    except (pyarrow.ArrowException, UnicodeError) as error:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        raise BlastError(f"cannot read {what}: {cause!r}. {_expected(source)}".strip()) from error
    if len(headers) < 2 or not any(map(_split, headers)):
        message = f"{what} has no observations, actions or rewards; it has {listed(headers)}"
        raise BlastError(f"{message}. {_expected(source)}".strip())
    table = _without_empty_rows(table)
    if table.num_rows == 0:
        raise BlastError(f"{what} has no rows")
    return _named_arrays(table, what)


def _expected(source: Any) -> str:
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    if suffix not in (".csv", ".tsv"):
        return ""
    return (
        "It should be UTF-8, with the names in its first line, between commas, semicolons or tabs"
    )


def _read_file(path: Path) -> Any:
    from pyarrow import csv, parquet

    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        with parquet.ParquetFile(path) as file:
            size = file.metadata.num_rows * file.metadata.num_columns
            if size > MAX_VALUES:
                raise BlastError(f"{path} holds {size:,} values; the limit is {MAX_VALUES:,}")
            return file.read()
    with path.open("rb") as text:
        names = text.readline(_LONGEST_HEADER)
    # NumPy breaks a long array's text into lines, and pandas writes that into a cell.
    parsing = csv.ParseOptions(
        delimiter=chr(max(b",;\t", key=names.count)),
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    converting = csv.ConvertOptions(strings_can_be_null=True)
    return csv.read_csv(path, parse_options=parsing, convert_options=converting)


def _without_empty_rows(table: Any) -> Any:
    filled = np.logical_or.reduce([column.is_valid().to_numpy() for column in table.columns])
    return table if filled.all() else table.filter(filled)


def _split(header: str) -> tuple[str, int | str | None] | None:
    """A header as a known name and a suffix: `obs_3` is `obs` and 3. None if it is unknown."""
    name = plain(header)
    if meaning_of(name):
        return name, None
    numbered = _NUMBERED.fullmatch(name)
    if numbered and meaning_of(numbered["stem"]) in _VECTORS:
        return numbered["stem"], int(numbered["number"])
    stem, slash, key = header.strip().partition("/")
    if slash and meaning_of(stem) in ("observations", "next_observations"):
        numbered = re.fullmatch(r"(?P<key>.+)[_./\[](?P<number>\d+)\]?", key)
        if numbered:
            return f"{plain(stem)}/{numbered['key']}", int(numbered["number"])
        return f"{plain(stem)}/{key}", None
    # The longest stem comes first, so that `obs_next_x` is no part of `obs`.
    for separator in reversed(list(re.finditer(r"[_.]", name))):
        if meaning_of(name[: separator.start()]) in _VECTORS:
            return name[: separator.start()], name[separator.end() :]
    return None


def _named_arrays(table: Any, what: str) -> dict[str, Any]:
    headers = table.column_names
    groups: dict[str, Parts] = {}
    arrays: dict[str, Any] = {}
    for position, header in enumerate(headers):
        split = _split(header)
        if split is None:
            arrays[header.replace("/", " ")] = None  # unread, but messages list it
            continue
        name, suffix = split
        if groups.setdefault(name, {}).setdefault(suffix, position) != position:
            raise BlastError(f"{what} has the column {header!r} twice: remove one")

    stems = wanted_names({name.partition("/")[0] for name in groups})
    wanted = {stem for names in stems.values() for stem in names}
    suffixes = _named_suffixes(groups)
    for name, parts in groups.items():
        stem = name.partition("/")[0]
        if stem not in wanted:
            continue
        meaning = str(meaning_of(stem))
        positions = _positions(parts, suffixes, headers, f"{what}: {name}")
        columns = [_array(table[p], meaning, f"{what}: {headers[p]!r}") for p in positions]
        arrays[name] = columns[0] if len(columns) == 1 else np.column_stack(columns)
        if meaning.endswith("observations"):
            arrays[name] = each(_as_observations, arrays[name])
    return arrays


def _named_suffixes(groups: Mapping[str, Parts]) -> list[int | str | None]:
    """The order of the observations' columns, which those of the next observations take too."""
    for name, parts in groups.items():
        if meaning_of(name) == "observations":
            return list(parts)
    return []


def _positions(
    parts: Parts, observation_suffixes: list[int | str | None], headers: list[str], what: str
) -> list[int]:
    """The columns of one array, in the order of its entries."""
    numbers = sorted(suffix for suffix in parts if isinstance(suffix, int))
    if numbers and None in parts:
        raise BlastError(f"{what} is there both whole and as numbered columns: remove one")
    if numbers and numbers != list(range(min(numbers[0], 1), numbers[-1] + 1)):
        raise BlastError(f"{what} lacks a numbered column; it has {listed(numbers)}")
    if not numbers and None not in parts:
        same_suffixes = set(parts) == set(observation_suffixes)
        return [parts[suffix] for suffix in (observation_suffixes if same_suffixes else parts)]

    # Beside `action` or `action_0`, a column such as `action_prob` is no part of the action.
    others = [headers[position] for suffix, position in parts.items() if isinstance(suffix, str)]
    if others:
        log = logging.getLogger("blast_agent")
        log.warning("blast-agent: %s is read without %s", what, listed(others))
    return [parts[number] for number in numbers] if numbers else [parts[None]]


def _as_observations(array: Array) -> Array:
    """Whole numbers in a table are rarely meant as integers, and one column is a vector of one."""
    if array.dtype == np.int64:
        array = array.astype(np.float64)
    return array.reshape(-1, 1) if array.ndim == 1 else array


def _array(column: Any, meaning: str, what: str) -> Any:
    """An Arrow column in NumPy. Lists add an axis, and a struct gives a dictionary."""
    from pyarrow import compute, types

    if column.null_count:
        row = np.argmax(np.asarray(column.is_null()))
        raise BlastError(f"{what} is empty or NaN at row {row}")
    if types.is_struct(column.type):
        fields = zip(column.type, column.flatten(), strict=True)
        return {field.name: _array(values, meaning, what) for field, values in fields}
    if types.is_nested(column.type):
        lengths = np.asarray(compute.list_value_length(column))
        if (lengths != lengths[:1]).any():
            row = np.argmax(lengths != lengths[0])
            raise BlastError(f"{what} has {lengths[row]} values at row {row}, not {lengths[0]}")
        values = compute.list_flatten(column)
        if values.null_count:
            row = np.argmax(np.asarray(values.is_null())) // lengths[0]
            raise BlastError(f"{what} lacks a value at row {row}")
        inner = _array(values, meaning, what)
        return inner.reshape(len(lengths), lengths.max(initial=0), *inner.shape[1:])
    is_text = types.is_string(column.type) or types.is_large_string(column.type)
    if is_text and meaning not in LABELS:
        return _array(_parsed(column, what), meaning, what)
    return np.array(column)


def _parsed(column: Any, what: str) -> Any:
    """Text as flags or numbers. `[1, 2]` and `[1 2]`, as pandas writes arrays, become lists."""
    import pyarrow
    from pyarrow import compute

    text = compute.utf8_lower(compute.utf8_trim_whitespace(column))
    if compute.all(compute.is_in(text, pyarrow.array(["true", "false"]))).as_py():
        return compute.equal(text, "true")
    with explained(f"{what} should hold plain numbers, such as -1234.5"):
        if not compute.all(compute.starts_with(text, "[")).as_py():
            return text.cast(pyarrow.float64())
        entries = compute.split_pattern_regex(compute.utf8_trim(text, "[] "), r"[,\s]+")
        whole = not compute.any(compute.match_substring_regex(text, r"[.a-z]")).as_py()
        return entries.cast(pyarrow.list_(pyarrow.int64() if whole else pyarrow.float64()))
