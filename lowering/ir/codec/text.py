"""JSON text, and the checks that raw JSON passes before the IR trusts it."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import re
from collections.abc import Iterator, Mapping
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


def loads(blob: Blob) -> Any:
    if blob.size > limits.JSON_BYTES:
        raise ValueError(f"it is over the limit of {limits.JSON_BYTES} bytes")
    text = blob.read()
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # older releases write a bare Infinity, which is not JSON
        return json.loads(text, parse_constant=str)


@contextlib.contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn whatever malformed JSON makes the decoder raise into an error that names the member."""
    try:
        yield
    except KeyError as error:
        raise BadInput(f"{label} is malformed: it lacks {error}") from error
    except RecursionError as error:
        raise BadInput(f"{label} is nested too deeply") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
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


def checked(raw: Any, kind: type[T]) -> T:
    if type(raw) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {str(raw)[:40]!r}")
    return raw


def identifier(raw: Any) -> str:
    """PyTorch pastes these names into Python source, so each must be nothing but a name."""
    if not checked(raw, str).isidentifier():
        raise ValueError(f"the name {raw[:80]!r} is not an identifier")
    return str(raw)


def quotable(raw: Any) -> str:
    """PyTorch pastes these names between double quotes, with no escapes."""
    if BREAKS_OUT.search(checked(raw, str).replace("'", "")):
        raise ValueError(f"the name {raw[:80]!r} holds a quote, a backslash or a line break")
    return str(raw)


def variant(raw: Any) -> tuple[str, Any]:
    """Split a tagged union."""
    if len(checked(raw, dict)) != 1:
        raise ValueError(f"expected one of several kinds, found {str(raw)[:40]!r}")
    return next(iter(raw.items()))  # type: ignore[no-any-return]


def without(raw: Mapping[str, Any], *known: str) -> dict[str, Any]:
    return {key: entry for key, entry in raw.items() if key not in known}


def decode_float(raw: Any) -> float:
    return _NOT_FINITE[raw] if type(raw) is str else float(raw)


def encode_float(number: float) -> float | str:
    return float(number) if math.isfinite(number) else json.dumps(number)
