"""A target that a user wrote. Each mistake is refused with its line, since a misspelt limit would limit nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowering.errors import BadInput, TooNew, suggestion
from lowering.ir import ops
from lowering.ir.ops import families
from lowering.ir.targets import ON_NUMBERS
from lowering.ir.types import DType
from lowering.support import userfiles
from lowering.targets import reading, spelling
from lowering.targets.forms import Form
from lowering.targets.target import FORM_LISTS, Ban, Limits, Preferences, Target

BOOKKEEPING = ON_NUMBERS | families.aten("sym_size sym_numel")  # arithmetic on sizes, which needs no kernel
_LIMITS = ("dtypes", "max_rank", "refuses")
_CHOICES = {"weight_kernel": ("", "dynamic", "blocks"), "stft": ("factored", "convolution", "product")}
_KEYS = ("version", "extends", *reading.SETTINGS, "ops", "without", "bans", "speed", *_LIMITS)


class TargetFile:
    def __init__(self, path: Path) -> None:
        self.path, self._table = path, userfiles.read_table(path)
        if not self._table:
            raise BadInput(f"{path}: is empty", hint='a target needs at least extends = "NAME", ops, or a limit')
        with self._at("version"):
            _check_version(self._table.get("version", reading.VERSION))
        for key in self._table:
            if key not in _KEYS:
                with self._at(key):
                    raise BadInput(f"a target has no key {key!r}", hint=_advise_on_key(key, _KEYS))

    def find_base(self, chain: Sequence[Path]) -> str | Path | None:
        """What it extends. `chain` holds the files that led here, and this one."""
        if "extends" not in self._table:
            return None
        with self._at("extends"):
            base = reading.locate(_expect("extends", self._table["extends"], str), self.path.parent)
            if isinstance(base, Path) and not os.path.exists(base):
                near = suggestion(base.name, [file.name for file in base.parent.glob("*.toml")])
                raise BadInput(f"there is no file {base} to extend", hint=near)
            if isinstance(base, Path) and any(map(base.samefile, chain)):
                raise BadInput(f"the target extends itself: {' -> '.join(map(str, (*chain, base)))}")
        return base

    def apply_to(self, base: Target) -> Target:
        target = replace(base, name=self.path.stem, description="", files=(self.path, *base.files))
        target = replace(target, limits=self._read_limits(self._table, base.limits), **self._read_settings())
        entries = self._read_ops()
        added = {op: limits for op, limits in entries.items() if limits is not None}
        if added or ("ops" in self._table and not entries):
            target = _add(target, added)
        lost: list[str | DType] = [op for op, limits in entries.items() if limits is None]
        for word in self._read_words("without", self._table.get("without", [])):
            with self._at("without", word):
                lost.append(spelling.read_op_or_dtype(word))
        kept = (ban for ban in base.bans if added.keys().isdisjoint((ban.op, ban.op.rpartition(".")[0])))
        bans = (*kept, *self._read_bans("bans", self._table))
        return replace(remove(target, lost), bans=bans, preferences=self._read_preferences(base.preferences))

    def _read_bans(self, key: str, table: dict[str, Any]) -> Iterator[Ban]:
        for text in self._read_words(key, table.get(key, [])):
            with self._at(key, text):
                ban = spelling.read_ban(text)
            yield ban

    def _read_preferences(self, base: Preferences) -> Preferences:
        """Each key takes the place of the base's."""
        table: dict[str, Any] = self._table.get("speed", {})
        known = vars(base)
        if type(table) is not dict:
            with self._at("speed"):
                raise BadInput(f"speed is a table with the keys {', '.join(known)}, not {table!r}")
        for key, value in table.items():
            with self._at("speed", key):
                if key not in known:
                    raise BadInput(f"speed has no key {key!r}", hint=_advise_on_key(key, list(known)))
                if key not in FORM_LISTS and _expect(key, value, type(known[key])) not in _CHOICES.get(key, [value]):
                    raise BadInput(f"{key} is one of {', '.join(map(repr, _CHOICES[key]))}, not {value!r}")
        changes: dict[str, Any] = table | {
            key: tuple(self._read_bans(key, table)) for key in FORM_LISTS if key in table
        }
        return replace(base, **changes)

    def _read_settings(self) -> dict[str, Any]:
        settings = {key: self._table[key] for key in reading.SETTINGS if key in self._table}
        for key, value in settings.items():
            with self._at(key):
                _expect(key, value, reading.SETTINGS[key])
                if key == "backend" and value not in ("", *reading.BUILT_IN):
                    hint = suggestion(value, reading.BUILT_IN) or f"they are {', '.join(reading.BUILT_IN)}"
                    raise BadInput(f"there is no back end {value!r}", hint=hint)
                if key == "name" and not (value.strip() and value.isprintable()):
                    raise BadInput("name must be one line of text")
        return settings

    def _read_ops(self) -> dict[str, Limits | None]:
        """None for an op that is removed."""
        found: dict[str, Limits | None] = {}
        for word, entry in self._list_entries(self._table.get("ops", {})):
            with self._at("ops", word):
                if word in _KEYS and not spelling.schemas_of(f"aten.{word}"):
                    raise BadInput(f"{word} is not an op", hint=f"move {word} above [ops]")
                op = spelling.read_op(word)
                if type(entry) not in (bool, dict):
                    raise BadInput(f"{word} takes true, false or limits such as {{ max_rank = 4 }}, not {entry!r}")
            limits = self._read_entry(word, op, entry) if type(entry) is dict else Limits() if entry else None
            if found.setdefault(op, limits) != limits:
                with self._at("ops", word):
                    raise BadInput(f"{op} is given twice, with different limits")
        return found

    def _list_entries(self, given: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """TOML reads the key `aten.add.Tensor`, without quotes, as tables in tables."""
        for item in given if type(given) is list else [given]:
            if type(item) is str:
                yield item, True
            elif type(item) is not dict:
                with self._at("ops"):
                    raise BadInput(f"ops takes a list of names, or a table of names and limits, not {item!r}")
            for key, entry in item.items() if type(item) is dict else ():
                fields = entry.items() if type(entry) is dict else ()
                inner = {name: part for name, part in fields if name not in _KEYS and type(part) in (bool, dict)}
                if not inner or len(inner) < len(entry):
                    yield prefix + key, {name: part for name, part in fields if name not in inner} if inner else entry
                yield from self._list_entries(inner, f"{prefix}{key}.")

    def _read_entry(self, word: str, op: str, entry: dict[str, Any]) -> Limits:
        for key in entry:
            if key not in _LIMITS:
                with self._at("ops", word, key):
                    hint = f"move {key} above [ops]" if key in _KEYS else _advise_on_key(key, _LIMITS)
                    raise BadInput(f"an op has no limit {key!r}", hint=hint)
        return self._read_limits(entry, Limits(), op, "ops", word)

    def _read_limits(self, entry: dict[str, Any], limits: Limits, op: str = "", *place: str) -> Limits:
        """Dtypes and the rank take the place of those in `limits`. Refused forms add to them."""
        if "dtypes" in entry:
            dtypes = set()
            for word in self._read_words("dtypes", entry["dtypes"], *place):
                with self._at(*place, "dtypes", word):
                    dtypes.add(spelling.read_dtype(word))
            limits = replace(limits, dtypes=frozenset(dtypes))
        if "max_rank" in entry:
            with self._at(*place, "max_rank"):
                limits = replace(limits, max_rank=read_rank(entry["max_rank"]))
        texts = self._read_words("refuses", entry.get("refuses", []), *place)
        return replace(limits, refuses=(*limits.refuses, *(self._read_form(text, op, *place) for text in texts)))

    def _read_form(self, text: str, op: str, *place: str) -> Form:
        facts = set()
        for word in text.split() or [text]:
            with self._at(*place, "refuses", word):
                facts.add(spelling.read_fact(word, op))
        return frozenset(facts)

    def _read_words(self, key: str, given: Any, *place: str) -> list[str]:
        """One word stands for a list of one."""
        words = given if type(given) is list else [given]
        if strays := [word for word in words if type(word) is not str]:
            with self._at(*place, key):
                raise BadInput(f"{key} takes a list of names in quotes, not {strays[0]!r}")
        return words

    @contextlib.contextmanager
    def _at(self, *words: str) -> Iterator[None]:
        """Give an error the line of the last of `words`. The first two may stand together, as in [ops.conv2d]."""
        try:
            yield
        except BadInput as error:
            trails = (words, (".".join(words[:2]), *words[2:]), words[-1:], words[:1])
            places = (userfiles.locate(self.path, *trail) for trail in trails)
            place = next((place for place in places if place != str(self.path)), self.path)
            error.message = f"{place}: {error.message}"
            raise


def _check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise BadInput(f"there is no version {version!r}", hint=f"write version = {reading.VERSION}")
    if version > reading.VERSION:
        raise TooNew(f"the target is of version {version}; this reads version {reading.VERSION}")


def _advise_on_key(key: str, known: Sequence[str]) -> str:
    return suggestion(key, known) or f"the keys are {', '.join(known)}"


def _expect(key: str, value: Any, wanted: type) -> Any:
    if type(value) is not wanted:
        kind = {bool: "true or false", int: "a whole number"}.get(wanted, "text in quotes")
        raise BadInput(f"{key} takes {kind}, not {value!r}")
    return value


def read_rank(rank: Any) -> int:
    if type(rank) is not int or rank < 1:
        raise BadInput(f"max_rank takes a whole number of at least 1, not {rank!r}")
    return rank


def _is_covered(op: str, names: Collection[str]) -> bool:
    return op in names or op.rpartition(".")[0] in names


def _add(target: Target, added: dict[str, Limits]) -> Target:
    """A packet overrides what the target said of its overloads. The first list of ops is all of them."""
    before = dict.fromkeys(sorted(BOOKKEEPING), Limits()) if target.ops is None else target.ops
    reopened = {op.rpartition(".")[0] for op in added} & target.without
    siblings = {schema.op for packet in reopened for schema in ops.overloads(packet)}
    without = frozenset(op for op in (target.without - reopened) | siblings if not _is_covered(op, added))
    kept = {op: limits for op, limits in before.items() if not _is_covered(op, added)}
    return replace(target, ops=kept | added, without=without)


def remove(target: Target, lost: Sequence[str | DType]) -> Target:
    """The target without these ops and dtypes."""
    if dtypes := {item for item in lost if isinstance(item, DType)}:
        before = frozenset(DType) if target.limits.dtypes is None else target.limits.dtypes
        target = replace(target, limits=replace(target.limits, dtypes=before - dtypes))
    if (names := {item for item in lost if isinstance(item, str)}) and target.ops is not None:
        target = replace(target, ops={op: limits for op, limits in target.ops.items() if not _is_covered(op, names)})
    return replace(target, without=target.without | names)
