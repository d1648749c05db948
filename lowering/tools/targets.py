"""What the `targets` command shows. It imports neither torch nor a back end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lowering.errors import BadInput
from lowering.ir.targets import ON_NUMBERS
from lowering.support.sections import Section, Table
from lowering.targets import reading
from lowering.targets.backends.formats import BACKENDS, Backend
from lowering.targets.target import Limits, Target

VERSION = 1
_FLAGS = [key for key, kind in reading.SETTINGS.items() if kind is bool]


def overview() -> Section:
    entries = [_describe(reading.find(name)) for name in reading.BUILT_IN]
    rows = [(entry["name"], entry["extension"], entry["probed"], _spell_installed(entry)) for entry in entries]
    table = Table("", ["target", "file", "probed with", "installed"], rows, None)
    return Section("Targets", (), [table], {"version": VERSION, "targets": entries})


def details(target: Target) -> Section:
    entry = _describe(target) | _limits_json(target.limits) | {"without": sorted(target.without)}
    entry["bans"] = [" ".join([ban.op, *sorted(ban.form)]) for ban in target.bans]
    by_op = {op: _limits_json(limits) for op, limits in sorted((target.ops or {}).items())}
    entry["ops"] = None if target.ops is None else by_op
    facts = {
        "files": ", ".join(entry["files"]),
        "probed with": target.probed,
        "back end": target.backend and f"{target.backend}: {entry['extension']} files, the extra {entry['extra']}",
        "installed": target.backend and _spell_installed(entry),
        "dtypes": "all" if entry["dtypes"] is None else " ".join(entry["dtypes"]) or "none",
        "max_rank": str(target.limits.max_rank or "any"),
        "refuses": "; ".join(entry["refuses"]),
        **{key: str(entry[key]).lower() for key in _FLAGS},
        "without": " ".join(entry["without"]),
        "bans": "; ".join(entry["bans"]),
        "ops": "all" if target.ops is None else f"{len(target.ops):,}",
    }
    tables = [Table("", ["", ""], [(key, text) for key, text in facts.items() if text], None)]
    listed = {op: limits for op, limits in by_op.items() if op not in ON_NUMBERS}
    rows = [(op.removesuffix(".default"), _spell_limits(limits)) for op, limits in listed.items()]
    on_sizes = [op.rpartition(".")[2] for op in by_op if op in ON_NUMBERS]
    rows += [("arithmetic on sizes", " ".join(on_sizes))] if on_sizes else []
    tables.append(Table("", ["op", "limits"], rows, None))
    lines = [target.description] if target.description else []
    return Section(target.name, lines, tables, {"version": VERSION, "targets": [entry]})


def _describe(target: Target) -> dict[str, Any]:
    backend = BACKENDS.get(target.backend)
    return {
        **{key: getattr(target, key) for key in reading.SETTINGS},
        "files": list(map(str, target.files)),
        "extension": backend and backend.suffix,
        "extra": backend and backend.name,
        "installed": backend and is_installed(backend),
        "versions": {package: _find_version(package) for package in (backend.packages if backend else ())},
    }


def is_installed(backend: Backend) -> bool:
    try:
        backend.check_installed()
    except BadInput:
        return False
    return True


def _find_version(package: str) -> str | None:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=package)), None)


def _spell_installed(entry: Mapping[str, Any]) -> str:
    if not entry["installed"]:
        return f"no: pip install '.[{entry['extra']}]'"
    return ", ".join(f"{package} {version}" if version else package for package, version in entry["versions"].items())


def _limits_json(limits: Limits) -> dict[str, Any]:
    return {
        "dtypes": None if limits.dtypes is None else sorted(map(str, limits.dtypes)),
        "max_rank": limits.max_rank,
        "refuses": [" ".join(sorted(form)) for form in limits.refuses],
    }


def _spell_limits(entry: Mapping[str, Any]) -> str:
    parts = [] if entry["dtypes"] is None else [f"only {' '.join(entry['dtypes']) or 'without tensors'}"]
    parts += [f"at most {entry['max_rank']} axes"] if entry["max_rank"] else []
    return "; ".join([*parts, *(f"not {form}" for form in entry["refuses"])])
