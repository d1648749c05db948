from typing import Annotated

from typer import Argument, Option

from .. import completion


def command(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A pass to explain.", autocompletion=completion.pass_names)
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    imports: Annotated[
        list[str] | None, Option("--import", metavar="MODULE", help="Import a module or .py file of passes.")
    ] = None,
) -> None:
    """List the passes, or explain one and its options.

    Examples:
      lower-model passes
      lower-model passes complex
    """
    import contextlib
    import sys

    from lowering.errors import BadInput
    from lowering.passes import custom, registry
    from lowering.support import plugins

    from ..views import passes as view
    from ..views.terminal import print_json, print_warning

    with contextlib.redirect_stdout(sys.stderr):
        plugins.import_modules(imports)
        pass_classes = [registry.find(known) for known in ([name] if name else registry.names())]
        for plugin in () if name else custom.names():
            try:
                pass_classes.append(registry.find(plugin))
            except BadInput as error:
                print_warning(str(error))
    if as_json:
        print_json(view.to_json(pass_classes))
    elif name:
        view.print_pass(pass_classes[0])
    else:
        view.print_list(pass_classes)
