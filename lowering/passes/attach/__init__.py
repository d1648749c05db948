"""The `attach` pass. It reads a checkpoint's headers; the bytes are read as the output is written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from lowering.errors import BadInput
from lowering.ir.program import Program
from lowering.ir.types import Device
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.support.sections import Table, plural, size_text

_DEVICE = re.compile(r"(cpu|cuda|xpu|mps|mtia|hpu|xla)(?::(\d{1,3}))?", re.ASCII)


@dataclass(frozen=True)
class Attach(Pass):
    """Give a meta or fake export its weights, from safetensors.

    Names are matched through wrappers and ties. The graph and its sample inputs move to a real device. Before shard
    and partition in one run, only each rank's slices are read and written.
    """

    name = "attach"
    fidelity = Fidelity.EXACT
    phase = Phase.BIND
    traits = (Trait.STARTS_ANEW, Trait.ADDS_VALUES)

    weights: tuple[Path, ...] = option((), "Files, or Hugging Face folders. A later one overrides an earlier.")
    device: str = option("cpu", "Where the program is to run, such as cuda.")

    def __post_init__(self) -> None:
        if not self.weights:
            raise BadInput("attach needs weights=FOLDER or weights=FILE.safetensors")
        self._read_device()

    def _read_device(self) -> Device:
        if not (found := _DEVICE.fullmatch(self.device.lower())):
            raise BadInput(f"attach: {self.device!r} is no device", hint="write cpu, cuda or cuda:1")
        return Device(found[1], None if found[2] is None else int(found[2]))

    def apply(self, program: Program) -> Changes:
        from lowering.passes.attach import checkpoints, filling, matching

        matched = matching.match(program, [checkpoints.read(path) for path in self.weights])
        converted = filling.fill(program, matched.found, matched.dropped)
        made = filling.move(program, self._read_device())
        size = sum({data.blob: data.blob.size for data in matched.found.values()}.values())
        warnings = [f"{plural(count, 'weight')} went from {old} to {new}" for (old, new), count in converted.items()]
        if matched.surplus:
            warnings.append(f"no weight takes {plural(len(matched.surplus), 'tensor')}, such as {matched.surplus[0]}")
        lines = [
            f"gave {plural(len(matched.found), 'weight')} ({size_text(size)}) their data, on {self._read_device()}"
        ]
        lines += [f"{plural(made, 'sample input')} had no values: integers are now ones, and the rest zeros"] * bool(
            made
        )
        return Changes(
            "\n".join(lines),
            {
                "weights": len(matched.found),
                "bytes": size,
                "surplus": len(matched.surplus),
                "dropped": len(matched.dropped),
            },
            [Table("Names", ("in the program", "in the checkpoint", "weights"), matched.prefixes)],
            {"surplus": matched.surplus, "dropped": matched.dropped},
            warnings=warnings,
        )
