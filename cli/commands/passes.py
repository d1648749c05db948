from typing import Annotated

from typer import Argument, Option


def command(
    name: Annotated[str | None, Argument(help="A pass to explain.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the passes, or explain one and its options."""
    from inspect import cleandoc

    from lowering.passes import options, registry
    from lowering.sections import Section, Table

    from ..views.terminal import print_json, print_sections

    kinds = [registry.find(it) for it in ([name] if name else registry.names())]
    helps = {kind: cleandoc(kind.__doc__ or kind.name).splitlines() for kind in kinds}
    rows = {
        kind: [
            (it.name, it.takes, "" if it.default is None else options.text_of(it.default), it.help)
            for it in options.options_of(kind).values()
        ]
        for kind in kinds
    }
    columns = ["name", "takes", "default", "help"]
    if as_json:
        entries = [
            {"name": kind.name, "fidelity": kind.fidelity, "help": "\n".join(helps[kind])}
            | {"options": [dict(zip(columns, row, strict=True)) for row in rows[kind]]}
            for kind in kinds
        ]
        print_json({"version": 1, "passes": entries})
    elif name:
        (kind,) = kinds
        print_sections([Section(f"{kind.name} ({kind.fidelity})", helps[kind], [Table("", columns, rows[kind], None)])])
    else:
        table = Table("", ["pass", "fidelity", ""], [(it.name, it.fidelity, helps[it][0]) for it in kinds], None)
        print_sections([Section("Passes", tables=[table])])
