"""Core ML, by coremltools. Its runtime exists only on macOS."""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

import coremltools
from torch.export import ExportedProgram

from lowering.ir.types import DType
from lowering.targets.backends.arrays import to_array, to_tensor
from lowering.targets.backends.messages import Conversion, Interface, Port

_ARRAY = coremltools.proto.FeatureTypes_pb2.ArrayFeatureType
_DTYPES = {
    _ARRAY.FLOAT32: DType.float32,
    _ARRAY.FLOAT16: DType.float16,
    _ARRAY.DOUBLE: DType.float64,
    _ARRAY.INT32: DType.int32,
}


def convert(program: ExportedProgram, conversion: Conversion) -> None:
    model = coremltools.convert(
        program.run_decompositions({}),
        outputs=[coremltools.TensorType(name=name) for name in conversion.outputs],
        minimum_deployment_target=coremltools.target.iOS18,
        compute_precision=coremltools.precision.FLOAT32,  # its default, float16, is lossy
        skip_model_load=True,
    )
    package = conversion.destination.with_suffix(".mlpackage")  # it insists on this letter case
    model.save(str(package))
    _make_reproducible(package)
    package.rename(conversion.destination)


def _make_reproducible(package: Path) -> None:
    """As saved, a package has the date, random identifiers, and maps in no order."""
    (package / "executorch_debug_handle_mapping.json").unlink(missing_ok=True)  # of nodes that the user never saw
    manifest = json.loads((package / "Manifest.json").read_text())
    items = manifest["itemInfoEntries"]
    identifiers = {old: str(uuid.uuid5(uuid.NAMESPACE_URL, item["path"])).upper() for old, item in items.items()}
    spec_file = package / "Data" / items[manifest["rootModelIdentifier"]]["path"]
    manifest["itemInfoEntries"] = {identifiers[old]: item for old, item in items.items()}
    manifest["rootModelIdentifier"] = identifiers[manifest["rootModelIdentifier"]]
    (package / "Manifest.json").write_text(json.dumps(manifest, indent=4, sort_keys=True) + "\n")
    spec = coremltools.utils.load_spec(str(spec_file))
    spec.description.metadata.userDefined.pop("com.github.apple.coremltools.conversion_date", None)
    spec_file.write_bytes(spec.SerializeToString(deterministic=True))


class Model:
    def __init__(self, path: Path) -> None:
        self._model = coremltools.models.MLModel(str(path), compute_units=coremltools.ComputeUnit.CPU_ONLY)
        description = self._model.get_spec().description
        self.interface = Interface(list(map(_port, description.input)), list(map(_port, description.output)))

    def call(self, calls: list[list[Any]]) -> list[Any]:
        ports = zip(self.interface.inputs, calls[-1], strict=True)
        outputs = self._model.predict({port.name: to_array(item).reshape(item.shape or 1) for port, item in ports})
        return [to_tensor(outputs[port.name]) for port in self.interface.outputs]


def _port(feature: Any) -> Port:
    array = feature.type.multiArrayType
    ranges = array.shapeRange.sizeRanges
    shape = [size.lowerBound if size.lowerBound == size.upperBound else None for size in ranges] or array.shape
    most = tuple(size.upperBound if size.upperBound >= 0 else None for size in ranges)
    return Port(feature.name, _DTYPES.get(array.dataType), tuple(shape), most)
