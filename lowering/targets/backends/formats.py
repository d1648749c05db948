"""The five back ends: what their files are called, and what must be installed to make them."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from lowering.errors import BadInput, CannotLower


class Backend(NamedTuple):
    name: str  # also of its built-in target, its extra, and its module here
    runtime: str
    suffix: str
    packages: tuple[str, ...]  # as pip names them
    companion: str = ""  # the suffix of a file of weights that may lie beside the model
    is_folder: bool = False
    keeps_state: bool = False
    holds_several: bool = False  # models, each as a method
    takes_numbers: bool = False  # as inputs, beside tensors
    may_fix_sizes: bool = False  # whether its converter keeps dynamic sizes only in some programs
    platform: str = ""  # the only one that its runtime exists for

    @property
    def can_run(self) -> bool:
        return self.platform in ("", sys.platform)

    def companions(self, model: Path) -> list[Path]:
        return [model.with_name(model.stem + self.companion)] if self.companion else []

    def check_replaceable(self, model: Path) -> None:
        """Of folders, only an empty one or an earlier package is replaced."""
        if self.is_folder and model.is_dir():
            present = {path.name for path in model.iterdir()} - {".DS_Store"}
            if present and present - {"executorch_debug_handle_mapping.json"} != {"Manifest.json", "Data"}:
                raise BadInput(f"will not replace {model}: it holds something other than a {self.runtime} package")

    def check_installed(self) -> None:
        if missing := [package for package in self.packages if not find_spec(package.replace("-", "_"))]:
            raise BadInput(
                f"the back end {self.name} is not installed: there is no {missing[0]}",
                hint=f"pip install '.[{self.name}]'",
            )

    def check_runnable(self, model: Path) -> None:
        """Before a file of its own is verified."""
        if not os.path.exists(model):
            raise BadInput(f"{model}: No such file or directory")
        if not self.can_run:
            hint = "verify the .pt2 that it was converted from"
            raise CannotLower(f"cannot verify {model}: {self.runtime} runs only on macOS", hint=hint)
        self.check_installed()

    def versions(self) -> str:
        from importlib import metadata

        def describe(package: str) -> str:
            found = next(iter(metadata.distributions(name=package)), None)  # none for a variant, as onnxruntime-gpu
            return f"{package} {found.version}" if found else package

        return ", ".join(map(describe, self.packages))


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "onnx", "ONNX Runtime", ".onnx", ("onnx", "onnxscript", "onnxruntime"), ".onnx.data", takes_numbers=True
        ),
        Backend("executorch", "ExecuTorch", ".pte", ("executorch",), keeps_state=True, holds_several=True),
        Backend("litert", "LiteRT", ".tflite", ("litert-torch",), may_fix_sizes=True),
        Backend("openvino", "OpenVINO", ".xml", ("openvino",), ".bin", takes_numbers=True),
        Backend("coreml", "Core ML", ".mlpackage", ("coremltools",), is_folder=True, platform="darwin"),
    )
}
FORMATS = ("pt2", *(backend.suffix[1:] for backend in BACKENDS.values()))


def of_suffix(suffix: str) -> Backend | None:
    """The back end whose files end so."""
    return next((backend for backend in BACKENDS.values() if backend.suffix == suffix.lower()), None)
