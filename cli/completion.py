"""What the shell offers for the names of passes, their options and their values."""

from __future__ import annotations


def pass_names(incomplete: str) -> list[str]:
    from lowering import custom
    from lowering.passes import registry

    return [name for name in (*registry.names(), *custom.names()) if name.startswith(incomplete)]


def passes(incomplete: str) -> list[str]:
    from lowering.passes import options, registry

    name, colon, _ = incomplete.partition(":")
    if not colon or name not in registry.names():
        return pass_names(incomplete)
    head = incomplete[: max(incomplete.rfind(","), len(name)) + 1]
    known = options.options_of(registry.find(name)).values()
    offers = (f"{head}{it.name}={choice}" for it in known for choice in it.choices or [""])
    return [offer for offer in offers if offer.startswith(incomplete)]


def requirements(incomplete: str) -> list[str]:
    from lowering.requirements import NAMES

    head = incomplete[: incomplete.rfind(",") + 1]
    return [head + name for name in NAMES if (head + name).startswith(incomplete)]
