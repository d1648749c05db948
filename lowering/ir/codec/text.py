"""JSON text, and the checks that raw JSON passes before the IR trusts it."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from lowering.archive import limits
from lowering.archive.blobs import Blob
from lowering.errors import BadInput

T = TypeVar("T")
_NOT_FINITE = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}
# What can end a string literal in the Python source that PyTorch generates from a program.
BREAKS_OUT = re.compile(r"""["'\\\n\r\0]""")

dumps = msgspec.json.Encoder().encode
parse = msgspec.json.Decoder().decode
# These leave each part as text, so that a large graph is never held as a tree of dictionaries.
split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def loads(blob: Blob, decode: Callable[[bytes | bytearray], Any] = parse) -> Any:
    if blob.size > limits.JSON_BYTES:
        raise ValueError(f"it is over the limit of {limits.JSON_BYTES} bytes")
    text = blob.read()
    try:
        return decode(text)
    except msgspec.DecodeError:  # older releases write a bare Infinity, which is not JSON
        return decode(dumps(json.loads(text, parse_constant=str)))


def parsed(parts: Mapping[str, msgspec.Raw], *but: str) -> dict[str, Any]:
    return {key: parse(part) for key, part in parts.items() if key not in but}


def shallow(raw: T) -> T:
    """For JSON that is later walked by recursion."""
    level: list[Any] = [raw]
    for _ in range(limits.NESTING):
        containers = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        if not (level := [item for container in containers for item in container]):
            return raw
    raise ValueError(f"it is nested more than {limits.NESTING} deep")


@contextlib.contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn whatever malformed JSON makes the decoder raise into an error that names the member."""
    try:
        yield
    except KeyError as error:
        raise BadInput(f"{label} is malformed: it lacks {error}") from error
    except RecursionError as error:
        raise BadInput(f"{label} is nested too deeply") from error
    except (msgspec.DecodeError, ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise BadInput(f"{label} is malformed: {error}") from error


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Building a graph makes no garbage, and the collector would walk the growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def checked(raw: Any, expected: type[T]) -> T:
    if type(raw) is not expected:
        raise ValueError(f"expected {expected.__name__}, found {str(raw)[:40]!r}")
    return raw


def identifier(raw: Any) -> str:
    """PyTorch pastes these names into Python source, so each must be nothing but a name."""
    if type(raw) is not str or not raw.isidentifier():
        raise ValueError(f"the name {str(raw)[:80]!r} is not an identifier")
    return raw


def quotable(raw: Any) -> str:
    """PyTorch pastes these names between double quotes, with no escapes."""
    if BREAKS_OUT.search(checked(raw, str).replace("'", "")):
        raise ValueError(f"the name {raw[:80]!r} holds a quote, a backslash or a line break")
    return str(raw)


def variant(raw: Any) -> tuple[str, Any]:
    """Split a tagged union."""
    if type(raw) is not dict or len(raw) != 1:
        raise ValueError(f"expected one of several kinds, found {str(raw)[:40]!r}")
    (pair,) = raw.items()
    return pair


def without(raw: Mapping[str, Any], *known: str) -> dict[str, Any]:
    return {key: entry for key, entry in raw.items() if key not in known}


def decode_float(raw: Any) -> float:
    if type(raw) is str and raw in _NOT_FINITE:
        return _NOT_FINITE[raw]
    return float(raw) if type(raw) is int else checked(raw, float)


def encode_float(number: float) -> float | str:
    return float(number) if math.isfinite(number) else json.dumps(number)
