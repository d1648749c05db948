"""The names that a user writes in a target: ops, dtypes and facts. Each is spelt out in full, or refused."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lowering.errors import BadInput, suggestion
from lowering.ir import ops
from lowering.ir.ops.schemas import packets_from
from lowering.ir.targets import ON_NUMBERS
from lowering.ir.types import DType
from lowering.targets.target import Ban

_TABLED = ("aten", "prims", "quantized_decomposed", "torchao")  # the namespaces of which all ops are known
_CONTROL = [f"higher_order.{name}" for name in ("cond", "while_loop", "map_impl", "scan", "associative_scan")]
_USUAL_OVERLOADS = ("default", "Tensor", "Scalar")
_NICKNAMES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32", "long": "int64"}
_OF_A_CALL = """
    dynamic empty mixed converts broadcast uneven shrinks idle partial fragile chained
    blind diagonal spreads expanded strided reduced masked unread grouped multi_query square weight_only unfused
""".split()
_OF_AN_ARGUMENT = """
    computed constant number set negative float huge tiny symbolic none many gaps several unequal positive above1
""".split()


def is_dtype(word: str) -> bool:
    return word.removeprefix("torch.") in DType.__members__


def read_dtype(word: str) -> DType:
    if not is_dtype(word):
        hint = _suggest_dtype(word) or suggestion(word, DType.__members__) or "write one as torch does, such as float32"
        raise BadInput(f"there is no dtype {word!r}", hint=hint)
    return DType[word.removeprefix("torch.")]


def _suggest_dtype(word: str) -> str:
    """For the usual other names, such as `long` and `fp16`."""
    meant = _NICKNAMES.get(word) or re.sub(r"^i(?=\d)", "int", re.sub(r"fp?(?=\d)", "float", word.lower()))
    return f"did you mean {meant}?" if is_dtype(meant) else ""


def read_op_or_dtype(word: str) -> str | DType:
    if is_dtype(word):
        return read_dtype(word)
    try:
        return read_op(word)
    except BadInput as error:
        if "." in word:
            raise
        near = suggestion(word, [*DType.__members__, *_short_names()])
        raise BadInput(f"there is no op or dtype {word!r}", hint=_suggest_dtype(word) or near or error.hint) from None


def read_op(word: str) -> str:
    """A packet or overload: "aten.unfold" for `unfold`, `aten::unfold` or `torch.ops.aten.unfold`."""
    name = word.removeprefix("torch.ops.").replace("::", ".")
    parts = name.split(".")
    if len(parts) > 3 or not all(part.isidentifier() for part in parts):
        raise BadInput(f"{word!r} is not the name of an op", hint="write one as unfold, aten.add.Tensor or my_ops.gelu")
    if name in ON_NUMBERS:
        return name
    lacks_namespace = len(parts) == 1 or (
        len(parts) == 2 and name == word and (parts[1] in _USUAL_OVERLOADS or bool(ops.overloads(f"aten.{parts[0]}")))
    )
    full = f"aten.{name}" if lacks_namespace else name
    if _is_tabled(full):
        return full
    if hint := _advise_on_op(full, lacks_namespace):
        raise BadInput(f"there is no op {word!r}", hint=hint)
    return full


def _is_tabled(op: str) -> bool:
    return bool(schemas_of(op))


def schemas_of(op: str) -> list[ops.Schema]:
    """Of an overload or a packet; none for a custom op."""
    return [found] if (found := ops.schema(op)) else ops.overloads(op)


def _advise_on_op(op: str, lacks_namespace: bool) -> str:
    """Empty if it can be a custom op."""
    namespace, name, *overload = op.split(".")
    if namespace == "torch":
        return (
            suggestion(op.rpartition(".")[2], _short_names()) or "name the ATen op, as `lower-model inspect` shows it"
        )
    if namespace not in _TABLED:
        meant = (f"{known}.{op.partition('.')[2]}" for known in _TABLED if _is_slip(namespace, known))
        return next((f"did you mean {other}?" for other in meant if _is_tabled(other)), "")
    if overload and (siblings := [schema.op.rpartition(".")[2] for schema in ops.overloads(f"{namespace}.{name}")]):
        return suggestion(overload[0], siblings) or f"the overloads of {name} are {', '.join(siblings)}"
    names = _short_names()
    elsewhere = [known for known in names if known.endswith(f".{name}")]
    if elsewhere and not name.startswith("_"):
        return f"did you mean {elsewhere[-1]}?"
    own = [packet.partition(".")[2] for packet in sorted(packets_from(f"{namespace}."))]
    near = suggestion(name, own) or "`lower-model inspect` shows a program's ops; a custom op is NAMESPACE.NAME"
    return near if lacks_namespace else re.sub(r"(?<=mean )|(?<= or )", f"{namespace}.", near)


def _is_slip(word: str, known: str) -> bool:
    from difflib import SequenceMatcher

    return SequenceMatcher(None, word.lower(), known).ratio() >= 0.75


def _short_names() -> list[str]:
    packets = sorted(packets_from(*(f"{namespace}." for namespace in _TABLED if namespace != "prims")))
    return [*(packet.removeprefix("aten.") for packet in packets), *_CONTROL]


def read_fact(word: str, op: str = "") -> str:
    """A fact as `forms.facts_of` spells it. Without a known op, any argument may be named."""
    schemas = schemas_of(op) if op else []
    formals = [formal for schema in schemas for formal in schema.parameters.values()]
    name, sign, rest = re.split(r"([:=])|$", word, maxsplit=1)
    if sign == "=" and rest and (name.isidentifier() or name.isdecimal()):
        types = {formal.type for formal in formals if formal.name.lower() == name.lower()}
        if types or not schemas:
            _check_value(name, rest.lower(), types)
            return word.lower()
        hint = suggestion(name, [formal.name for formal in formals]) or _list_arguments(formals)
        raise BadInput(f"{op} has no argument {name!r}", hint=hint)
    names = [*dict.fromkeys(formal.name for formal in formals), "result"] if schemas else [name]
    known = list(_list_facts(names, rest or name))
    if word in known:
        return word
    if sign and name not in names:
        raise BadInput(f"{op} has no argument {name!r}", hint=suggestion(name, names) or _list_arguments(formals))
    hint = suggestion(word, known) or 'facts are such as "int64", "dynamic", "self:rank5" and "keepdim=false"'
    raise BadInput(f"there is no fact {word!r}", hint=hint)


def read_ban(text: str) -> Ban:
    """An op, and after it the facts of a form, with slashes or spaces between them."""
    name, *facts = text.replace("/", " ").split() or [text]
    op = read_op(name)
    return Ban(op, frozenset(read_fact(fact, op) for fact in facts))


def _list_arguments(formals: list[ops.Parameter]) -> str:
    return f"its arguments are {', '.join(dict.fromkeys(formal.name for formal in formals))}"


def _list_facts(names: list[str], quality: str) -> Iterator[str]:
    rank = int(re.sub(r"[^0-9]", "", quality)[:3] or 0)
    yield from (*_OF_A_CALL, *DType.__members__, "rank>1", f"rank>{max(rank, 4)}")
    yield from (f"{name}:{known}" for name in names for known in (*_OF_AN_ARGUMENT, *DType.__members__, f"rank{rank}"))


def _check_value(name: str, value: str, types: set[str]) -> None:
    """A fact that no call can have would refuse nothing, and say nothing."""
    kinds = {spelt.rstrip("?") for spelt in types}
    if not kinds or (value == "none" and kinds != types):
        return
    if kinds == {"bool"} and value not in ("true", "false"):
        raise BadInput(f"{name} is true or false, not {value!r}", hint=suggestion(value, ("true", "false")))
    if kinds == {"ScalarType"}:
        read_dtype(value)
    if kinds <= {"int", "SymInt"} and not re.fullmatch(r"-?\d+", value):
        raise BadInput(f"{name} is a whole number, not {value!r}")
    if all(kind.endswith("]") or kind in ("float", "Tensor") for kind in kinds):
        raise BadInput(f"no fact gives the value of {name}", hint=f"{name}:set holds where it is not the default")
