"""What the shell offers for the names of passes, their options and their values."""

from __future__ import annotations

import os
import shlex

_BREAKS = (":", "=")


def answer_bash() -> bool:
    """Complete the options of a pass, if that is what bash asks for. All else is left to Typer.

    Bash hands over `complex:io=k` as five words, and puts an offer in the place of the last alone.
    """
    if os.environ.get("_LOWER_MODEL_COMPLETE") != "complete_bash":
        return False
    try:
        pieces = [*shlex.split(os.environ["COMP_WORDS"]), ""][: int(os.environ["COMP_CWORD"]) + 1]
    except (KeyError, ValueError):
        return False
    words: list[str] = []
    for piece in pieces:
        if words and (piece in _BREAKS or (piece and words[-1].endswith(_BREAKS))):
            words[-1] += piece
        else:
            words.append(piece)
    if words[-2:-1] not in (["-p"], ["--pass"]) or ":" not in words[-1]:
        return False
    kept = max(map(words[-1].rfind, _BREAKS)) + 1
    print(*(offer[kept:] for offer in passes(words[-1])), sep="\n")
    return True


def pass_names(incomplete: str) -> list[str]:
    from lowering.passes import custom, registry

    return [name for name in (*registry.names(), *custom.names()) if name.startswith(incomplete)]


def passes(incomplete: str) -> list[str]:
    from lowering.passes import options, registry

    name, colon, _ = incomplete.partition(":")
    if not colon or name not in registry.names():
        return pass_names(incomplete)
    head = incomplete[: max(incomplete.rfind(","), len(name)) + 1]
    known = options.options_of(registry.find(name)).values()
    offers = (f"{head}{option.name}={choice}" for option in known for choice in option.choices or [""])
    return [offer for offer in offers if offer.startswith(incomplete)]


def targets(incomplete: str) -> list[str]:
    """The built-in targets, and the TOML files that begin so."""
    import glob

    from lowering.targets.reading import BUILT_IN

    files = sorted(glob.glob(f"{glob.escape(incomplete)}*.toml"))
    return [name for name in BUILT_IN if name.startswith(incomplete)] + files


def formats(incomplete: str) -> list[str]:
    from lowering.targets.backends.formats import FORMATS

    return [name for name in FORMATS if name.startswith(incomplete)]


def requirements(incomplete: str) -> list[str]:
    from lowering.driver.requirements import NAMES

    head = incomplete[: incomplete.rfind(",") + 1]
    return [head + name for name in NAMES if (head + name).startswith(incomplete)]
