"""Convert plain arguments without pydantic, which Typer imports for that and which doubles the time of `inspect`.

Whatever is not plainly valid still goes to Typer, and so gets its checks and its message. A release of Typer that
is built in another way is left as it is.
"""

from __future__ import annotations

import inspect
import typing
from enum import Enum
from pathlib import Path
from typing import Any


class _Shortcut:
    def __init__(self, parameter: Any) -> None:
        self._typers_own = parameter.get_runtime_param

    def __call__(self) -> _Shortcut:
        return self

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            kind, info = param.type_descriptor.annotation, param.type_descriptor.parameter_info
            if value is None:
                return () if param.multiple or param.nargs == -1 else None
            if typing.get_origin(kind) is list:
                return [_plain(item, typing.get_args(kind)[0], info) for item in value]
            return _plain(value, kind, info)
        except (ValueError, TypeError, AttributeError):
            return self._typers_own().coerce(value, param=param, ctx=ctx)


def _plain(value: Any, kind: Any, info: Any) -> Any:
    is_simple = kind in (str, int, float, Path) or issubclass(kind, Enum) or kind is type(value) is bool
    if not is_simple or info.parser or info.exists or not (info.file_okay and info.dir_okay):
        raise TypeError(kind)
    result = kind(value)
    if not ((info.min is None or result >= info.min) and (info.max is None or result <= info.max)):
        raise ValueError(value)
    return result


def hastened(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if inspect.ismethod(getattr(parameter, "get_runtime_param", None)):
            parameter.get_runtime_param = _Shortcut(parameter)
    return parameters
