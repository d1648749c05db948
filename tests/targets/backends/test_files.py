"""Each back end's own file, judged by that back end's runtime and eager PyTorch. One child serves each."""

import dataclasses
import os
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import lowering
from lowering.driver import job
from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from lowering.ir.types import Device
from lowering.passes import registry
from lowering.targets import reading
from lowering.targets.backends import handover
from lowering.targets.backends.formats import BACKENDS
from lowering.targets.target import Target
from tests.programs import Function, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder", "shared_children")
RUNNABLE = ["onnx", "executorch", "litert", "openvino"]


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    best: torch.Tensor


torch.export.register_dataclass(Scores, serialized_type_name="a_library_that_the_child_lacks.Scores")


class Tagger(torch.nn.Module):
    """Its call has nested, keyword, literal and int64 inputs, and outputs of a foreign class and constants."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(11, 4), torch.nn.Linear(4, 3)

    def forward(self, ids, extra, scale, *, bias):
        logits = self.head(self.table(ids) + extra["shift"]) * scale + bias
        return Scores(logits, ids + 1), None, 3


def export_tagger(path, model=None):
    model = model or Tagger().eval()
    args, kwargs = (torch.randint(11, (2, 5)), {"shift": torch.randn(4)}, 2.0), {"bias": torch.randn(3)}
    export(model, args, path, kwargs=kwargs)
    return model


def on(*names):
    return pytest.mark.parametrize("backend", [BACKENDS[name] for name in names], ids=names)


def convert(source, destination, backend, *passes, target=None, **options):
    """Unlike `programs.convert`, also to a .pt2, and for a target that is not the back end's own."""
    own = None if str(destination).endswith(".pt2") else backend
    return lower(source, destination, *passes, format=own, target=target or reading.find(backend.name), **options)


def taking_everything(backend):
    return Target(name=backend.name, backend=backend.name)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run_stock(path, feed):
    """The outputs by name, or in order, from the runtime as its own docs use it."""
    arrays = {name: tensor.numpy() for name, tensor in feed.items()}
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return dict(zip([port.name for port in session.get_outputs()], session.run(None, arrays), strict=True))
    if path.endswith(".xml"):
        import openvino

        results = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)
        return {port.get_any_name(): array for port, array in results.items()}
    if path.endswith(".tflite"):
        from ai_edge_litert.interpreter import Interpreter

        narrowed = {name: array.astype("int32") if array.dtype == "int64" else array for name, array in arrays.items()}
        return Interpreter(model_path=path).get_signature_runner()(**narrowed)
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    return dict(enumerate(output.clone() for output in program.load_method("forward").execute(list(feed.values()))))


@on(*BACKENDS)
def test_the_file_has_the_callers_names_and_the_same_bytes_each_time(backend, empty_folder):
    model, name = export_tagger("in.pt2"), f"model{backend.suffix}"
    report = convert("in.pt2", f"first/{name}", backend, verify=True)
    assert report.verification.runtime == (backend.runtime if backend.can_run else "")
    assert backend.can_run or "runs only on macOS" in report.verification.notes[-1]
    assert "takes (ids, extra_shift, bias) and returns (output_0_logits, output_0_best)" in report.target.notes[0]
    narrowed = "the input ids is int32 in the file, not int64" in report.target.warnings
    assert narrowed == (backend.name in ("litert", "coreml"))
    assert sorted(os.listdir("first")) == sorted([name, *report.companions])
    first = contents("first")
    assert report.output_bytes == sum(map(len, first.values()))
    convert("in.pt2", f"first/{name}", backend)
    assert [name for name, data in contents("first").items() if data != first[name]] == []
    assert [name for name, data in first.items() if b".partial" in data or b"lower-model-" in data] == []
    if backend.name in RUNNABLE:
        ids, shift, bias = torch.randint(11, (2, 5)), torch.randn(4), torch.randn(3)
        outputs = run_stock(f"first/{name}", {"ids": ids, "extra_shift": shift, "bias": bias})
        logits = outputs[0 if backend.name == "executorch" else "output_0_logits"]
        torch.testing.assert_close(torch.as_tensor(logits), model(ids, {"shift": shift}, 2.0, bias=bias)[0].logits)
        assert lowering.verify("in.pt2", f"first/{name}").runtime == backend.runtime
        export_tagger("other.pt2")
        assert "output 0.logits is off" in str(lowering.verify("other.pt2", f"first/{name}")).replace("[0]", "0")


@on(*BACKENDS)
def test_dynamic_sizes_are_kept(backend):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU()).eval()
    export(model, [torch.randn(3, 4)], "in.pt2", dynamic=({0: Dim("batch", max=32)},))
    if backend.may_fix_sizes:  # its converter keeps them for a product, but not for a bias or a ReLU
        report = convert("in.pt2", f"out{backend.suffix}", backend, verify=True)
        assert "dimension 0 of input is fixed at 3" in report.target.warnings[0]
        model = torch.nn.Linear(4, 3, bias=False).eval()
        export(model, [torch.randn(3, 4)], "in.pt2", dynamic=({0: Dim("batch", max=32)},))
    report = convert("in.pt2", f"out{backend.suffix}", backend, verify=True)
    assert report.target.warnings == []
    assert len(report.verification.cases) > 1
    if backend.name in RUNNABLE:
        x = torch.randn(17, 4)
        (result,) = run_stock(f"out{backend.suffix}", {"input": x}).values()
        torch.testing.assert_close(torch.as_tensor(result), model(x))


@on("executorch", "coreml")
def test_a_size_without_a_bound_gets_one_that_is_announced(backend):
    export(lambda x: x * 2, [torch.randn(6, 4)], "in.pt2", dynamic=[{0: Dim.DYNAMIC}])
    report = convert("in.pt2", f"out{backend.suffix}", backend, verify=True)
    assert "dimension 0 of args_0 is at most" in report.target.warnings[0]
    assert len(report.verification.cases) > 1


@on("onnx")
def test_complex_values_pair_with_real_ones(backend):
    export(lambda z: z * z, [torch.randn(3, dtype=torch.complex64)], "in.pt2")
    report = convert("in.pt2", "out.onnx", backend, verify=True)
    assert "the input args_0 is now float32[3, 2], and was complex64[3]" in report.signature_changes
    assert lowering.verify("in.pt2", "out.onnx")


@on("onnx")
def test_a_converter_that_pairs_complex_values_itself_is_warned_of(backend):
    export(lambda z: z * z, [torch.randn(3, dtype=torch.complex64)], "in.pt2")
    report = convert("in.pt2", "out.onnx", backend, target=taking_everything(backend), verify=True)
    assert "is float32 in the file, with a last axis of 2, not complex64" in str(report.to_json())


@on("onnx", "litert", "openvino")
def test_state_is_never_handed_to_a_converter_that_would_drop_it(backend):
    export(Function(lambda self, x: self.total.add_(x) * 2, total=torch.randn(3)), [torch.randn(3)], "in.pt2")
    with pytest.raises(CannotLower, match="would lose what a call writes to total"):
        handover.clean(storage.load("in.pt2"), backend)


@on("onnx", "executorch")
def test_numbers_come_out_and_go_in_or_are_refused(backend):
    dynamic = [{0: Dim("rows", max=20)}, Dim.DYNAMIC]
    export(lambda x, n: (x + n, x.shape[0] * 2), [torch.randn(3, 2), 5], "in.pt2", dynamic=dynamic)
    if not backend.takes_numbers:
        with pytest.raises(CannotLower, match="takes only tensors, and args_1 is a number"):
            convert("in.pt2", f"out{backend.suffix}", backend)
        export(lambda x: (x + 1, x.shape[0] * 2), [torch.randn(3, 2)], "in.pt2", dynamic=dynamic[:1])
    report = convert("in.pt2", f"out{backend.suffix}", backend, target=taking_everything(backend), verify=True)
    assert {row.name for row in report.verification.comparisons} == {"output 0", "output 1"}


@on(*BACKENDS)
def test_an_output_may_be_an_input_or_come_twice(backend):
    args = torch.randn(3), torch.arange(2), torch.randn(2)
    export(lambda x, n, unused: (x, n, (y := x + 1), y, (flag := x > 0), flag, x.sum()), args, "in.pt2")
    assert convert("in.pt2", f"out{backend.suffix}", backend, verify=True).verification


@on(*BACKENDS)
def test_state_is_kept_over_two_calls_or_refused(backend):
    def accumulate(self, x, seen):
        self.total.add_(x)
        seen.add_(1)
        return self.total * seen

    export(Function(accumulate, total=torch.randn(3)), [torch.randn(3), torch.randn(3)], "in.pt2")
    if backend.keeps_state:
        report = convert("in.pt2", "out.pte", backend, verify=True)
        assert "a second call" in report.verification.cases
        assert lowering.verify("in.pt2", "out.pte")
    else:
        with pytest.raises(CannotLower, match="keeps no state, and a call writes to args_1"):
            convert("in.pt2", f"out{backend.suffix}", backend, target=taking_everything(backend))
        export(Function(lambda self, x: self.total.add_(x) * 2, total=torch.randn(3)), [torch.randn(3)], "in.pt2")
        report = convert("in.pt2", f"out{backend.suffix}", backend, target=taking_everything(backend), verify=True)
        assert "stateless" in [step.name for step in report.passes] and report.verification


@on("onnx", "litert", "openvino", "coreml")
def test_a_refusal_names_the_line_and_leaves_the_earlier_output(backend):
    model = torch.nn.Sequential(Function(lambda x: torch.linalg.eigvalsh(x) + 1))
    export(model, [torch.randn(3, 3)], "in.pt2")
    earlier = Path(f"out{backend.suffix}")
    earlier.mkdir() if backend.is_folder else earlier.write_text("earlier")
    with pytest.raises(CannotLower) as caught:
        convert("in.pt2", earlier, backend, target=taking_everything(backend))
    assert "linalg_eig" in str(caught.value) and len(str(caught.value)) < 600
    (problem,) = caught.value.problems
    assert problem.site.module == "0" and "self.function(*args)" in problem.site.code
    assert sorted(os.listdir()) == ["in.pt2", earlier.name]
    assert backend.is_folder or earlier.read_text() == "earlier"


@on(*RUNNABLE)
def test_a_broken_file_is_bad_input(backend):
    export(lambda x: x + 1, [torch.randn(3)], "in.pt2")
    Path(f"junk{backend.suffix}").write_bytes(b"no model at all, but long enough to have a header" * 3)
    with pytest.raises(BadInput, match="cannot load"):
        lowering.verify("in.pt2", f"junk{backend.suffix}")


@on("litert")
def test_the_runtime_judges_a_pt2_output(backend):
    export(lambda n: n * 100_000, [torch.tensor([70_000, 3])], "in.pt2")  # right only in 64 bits
    with pytest.raises(CannotLower, match="in LiteRT: output 0 is off"):
        convert("in.pt2", "out.pt2", backend, target=taking_everything(backend), verify=True)
    assert os.listdir() == ["in.pt2"]


@on("onnx")
def test_a_cuda_export_with_quantization_ops_converts(backend):
    import torch.ao.quantization.fx._decomposed

    ops, numbers = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)

    def forward(self, x):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *numbers), *numbers) + self.bias + torch.ones(3)

    program = storage.load(export(Function(forward, bias=torch.randn(3)), [torch.randn(3)], "cpu.pt2"))
    cuda = Device("cuda", 0)
    for value in program.graph.values():
        value.type = dataclasses.replace(value.type, device=cuda)
    for node in program.graph.walk():
        if node.arg("device", None):
            node.set_arg("device", cuda)
    weight = program.weights["bias"]
    program.weights["bias"] = dataclasses.replace(weight, type=dataclasses.replace(weight.type, device=cuda))
    storage.save(program, "cuda.pt2")
    assert convert("cuda.pt2", "out.onnx", backend, target=taking_everything(backend), verify=True).verification


@on("onnx")
def test_a_pickle_among_the_samples_never_reaches_the_converter(backend, empty_folder):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(empty_folder / "unpickled"),)

    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
    program._example_inputs = ((Marker(),), {})
    torch.export.save(program, "in.pt2")
    assert convert("in.pt2", "out.onnx", backend, verify=True).verification
    assert not os.path.exists("unpickled")


@on("onnx")
def test_each_program_of_a_folder_is_judged(backend):
    blocks = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()) for _ in range(2)]
    export(torch.nn.Sequential(*blocks), [torch.randn(2, 4)], "in.pt2")
    steps = (registry.parse("offload"),)
    report = job.run(job.Job(Path("in.pt2"), Path("out"), target=reading.find("onnx"), passes=steps, verify=True))
    judged = {row.name.partition(":")[0] for row in report.verification.comparisons}
    assert len(report.files) > 1 and judged >= set(report.files)


@on("openvino")
def test_an_input_keeps_its_name_under_an_idle_op(backend):
    export(lambda x: x[:, -4:] * 2, [torch.randn(3, 4)], "in.pt2")
    assert convert("in.pt2", "out.xml", backend, verify=True).target.warnings == []
