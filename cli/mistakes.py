"""Turn Typer's complaint about a command line into one of our errors, with a hint at what was meant."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

import typer

from lowering.errors import BadInput, suggestion

_UNKNOWN = re.compile(r"no such (command|option):? '?([^' ]+)'?")


def explain(error: typer.TyperException, program: str, commands: Sequence[str]) -> BadInput:
    message = getattr(error, "format_message", error.__str__)().rstrip(".")
    message = message[:1].lower() + message[1:]
    context = getattr(error, "ctx", None)
    path = context.command_path if context else program
    hint = ""
    if found := _UNKNOWN.match(message):
        kind, word = found.groups()
        message = f"there is no {kind} {word}"
        if kind == "command":
            hint = _suggest_command(word, program, commands)
        elif context:
            options = context.command.get_params(context)
            flags = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
            hint = _suggest_option(word, flags, is_before_command=context.parent is None)
    return BadInput(message, hint=hint or f"`{path} --help` shows the usage")


def _is_pass(word: str) -> bool:
    from lowering.passes import registry

    return re.split("[:=]", word)[0] in registry.names()


def _suggest_command(word: str, program: str, commands: Sequence[str]) -> str:
    if _is_pass(word):
        return f"it is a pass: {program} run IN.pt2 -o OUT.pt2 -p {word}"
    if word.lower().endswith(".pt2") or os.path.isfile(word):
        return f"a command comes before the file: `{program} run` or `{program} inspect`"
    return suggestion(word, commands)


def _suggest_option(word: str, flags: Sequence[str], *, is_before_command: bool) -> str:
    name = word.lstrip("-")
    if "--pass" in flags and _is_pass(name):
        return f"a pass is given with -p: -p {name}"
    # The dashes would make any two short options look alike.
    close = suggestion(name, [flag[2:] for flag in flags if flag.startswith("--")])
    return re.sub(r"(mean|or) ", r"\1 --", close) or ("options go after the command" if is_before_command else "")
