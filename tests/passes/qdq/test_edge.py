"""Programs in ExecuTorch's Edge dialect: saved by PyTorch, saved by ExecuTorch, and live."""

import pytest
import torch
from executorch import exir

import lowering
from lowering.ir.codec import edge
from tests.passes.qdq.models import pair, per_channel
from tests.passes.qdq.truth import calls, without
from tests.programs import Function, document

SCALES = torch.arange(1, 7) / 64


def to_edge(function, x):
    module = Function(function, scales=SCALES, zeros=torch.arange(6))
    return module, exir.to_edge(torch.export.export(module, (x,))).exported_program()


def nodes_of(path):
    nodes = document(path)["graph_module"]["graph"]["nodes"]
    return [(node["target"], node["inputs"], node["outputs"]) for node in nodes]


def test_a_saved_program_is_annotated_folded_and_restored_without_executorch(tmp_path, x):
    def model(self, x):
        return per_channel(pair(x, 0.02).sin(), self.scales, self.zeros, 1)[:, 2:].t().neg()

    source, folded, back = (tmp_path / f"{name}.pt2" for name in ("edge", "folded", "back"))
    torch.export.save(to_edge(model, x)[1], source)
    absent = ["executorch", "torch"]
    without(absent, "run", source, "-o", folded, "-pqdq:mode=fold")
    assert [target.split(".", 5)[5] for target, _, _ in nodes_of(folded)] == [
        "aten.sin.default", "aten.slice_copy.Tensor", "aten.permute_copy.default", "aten.neg.default",
    ]  # fmt: skip
    last = without(absent, "inspect", folded, "--qparams")["qdq"]["tensors"][-1]["params"]
    assert (last["axis"], last["scale"]["values"]) == (0, SCALES[2:].tolist())
    without(absent, "run", folded, "-o", back, "-pqdq:mode=restore")
    assert nodes_of(back) == nodes_of(source)
    assert lowering.verify(source, folded).max_error == 0


def split(self, x):
    return per_channel(x.sin(), self.scales, self.zeros, 1).split([2, 4], 1)[1].t().neg()


def test_a_live_program_stays_in_its_dialect(x):
    module, program = to_edge(split, x)
    folded = lowering.lower(program, "qdq:mode=fold")
    folded.validate()
    assert folded.dialect == "EDGE"
    assert folded.module()(x).equal(-x.sin()[:, 2:].t())
    assert lowering.qparams(folded, calls(folded)[-1]).inputs["self"].params.scale.equal(SCALES[2:])
    back = lowering.lower(folded, "qdq:mode=restore")
    assert back.module()(x).equal(module(x))
    assert {node.target for node in calls(back)} == {node.target for node in calls(program)}


def test_a_file_of_executorch_is_refused_with_advice_that_works(tmp_path, x):
    module, program = to_edge(split, x)
    exir.save(program, tmp_path / "old.pt2")
    with pytest.raises(lowering.BadInput, match=r"lowering\.save\(executorch\.exir\.load"):
        lowering.load(tmp_path / "old.pt2")
    lowering.save(exir.load(tmp_path / "old.pt2"), tmp_path / "new.pt2")
    lowering.save(lowering.lower(tmp_path / "new.pt2", "qdq"), tmp_path / "new.pt2")
    assert torch.export.load(tmp_path / "new.pt2").module()(x).equal(module(x))


def test_the_names_of_arguments_are_those_of_the_registry():
    checked = 0
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, name, overload = [*qualified.replace("::", ".").split("."), "default"][:3]
        if namespace in ("aten", "quantized_decomposed", "torchao") and not overload.endswith("out"):
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
            is_core = {torch.Tag.core, torch.Tag.view_copy} & set(op.tags)
            if (names := edge.names_of(f"{namespace}.{name}.{overload}")) and (
                is_core or "quantize_" in name or "choose_" in name
            ):
                if namespace != "aten" or is_core:
                    assert list(names) == [
                        argument.name for argument in op._schema.arguments if not argument.kwarg_only
                    ], qualified
                    checked += 1
    assert checked > 200


def test_an_overload_that_only_executorch_has_takes_the_names_of_the_default():
    assert edge.names_of("quantized_decomposed.quantize_per_tensor.out")[:3] == ["input", "scale", "zero_point"]
