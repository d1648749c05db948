import pytest
import torch

import lowering
from lowering.errors import CannotLower
from lowering.ir.types import DType
from lowering.rewrite.editor import Editor
from lowering.rewrite.narrowing import narrow
from tests.programs import export

DTYPES = {DType.int64: DType.int32, DType.float64: DType.float32}
INPUTS = (torch.tensor([1, 2]), torch.tensor([0.5, 1.5], dtype=torch.float64))


class Offset(torch.nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.register_buffer("offset", torch.tensor([offset, 1]))

    def forward(self, counts, x):
        return counts + self.offset, x * counts.to(torch.float64), x


def narrowed(folder, model, *, keep):
    program = lowering.load(export(model, INPUTS, folder / "in.pt2"))
    values = [value for value in program.graph.values() if value.is_tensor and value.tensor.dtype in DTYPES]
    with Editor(program) as editor:
        narrow(editor, DTYPES, values, keep_inputs=program.user_inputs if keep else (), keep_outputs=keep)
    lowering.save(program, folder / "out.pt2")
    return torch.export.load(folder / "out.pt2")


def test_weights_samples_and_the_signature_are_narrowed(tmp_path):
    exported = narrowed(tmp_path, Offset(7), keep=False)
    counts, scaled, x = Offset(7)(*INPUTS)
    assert exported.state_dict["offset"].dtype == torch.int32
    results = exported.module()(*exported.example_inputs[0])
    torch.testing.assert_close(results, (counts.int(), scaled.float(), x.float()))


def test_a_kept_signature_has_its_dtypes_even_where_an_input_is_returned(tmp_path):
    exported = narrowed(tmp_path, Offset(7), keep=True)
    assert exported.state_dict["offset"].dtype == torch.int32
    torch.testing.assert_close(exported.module()(*INPUTS), Offset(7)(*INPUTS))


def test_an_integer_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(CannotLower, match="offset: it holds a value beyond the range of int32"):
        narrowed(tmp_path, Offset(2**31), keep=False)
