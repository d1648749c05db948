import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model

import fixtures
import lowering
from lowering.errors import CannotLower
from lowering.tools.weights import export as write
from tests.blocks import Tied, Tower
from tests.programs import Function, command, command_json, export, lower

EXACTLY = {"atol": 0, "rtol": 0}


def test_every_dtype_and_layout_arrives_with_its_values(tmp_path):
    base = torch.randn(6, 8) * 50
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 complex128 float8_e4m3fn float8_e5m2"
    buffers = {f"a_{name}": base[:3, :3].clone().to(getattr(torch, name)) for name in dtypes.split()}
    buffers |= {"whole": base, "turned": base.T, "window": base[1:5:2, 3:], "row": base[2], "one": base[3, 3]}
    buffers |= {"spread": base[0].expand(3, 8), "empty": torch.zeros(0, 3), "large": torch.randn(1100, 2001).T}
    source = export(Function(lambda self, x: x + self.whole, **buffers), (base + 1,), tmp_path / "in.pt2")
    assert command_json("weights", source, "-o", tmp_path / "out.safetensors")["as_pairs"] == ["a_complex128"]
    buffers["a_complex128"] = torch.view_as_real(buffers["a_complex128"])
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), buffers, **EXACTLY)


@pytest.mark.parametrize("tied_once", [False, True])
def test_the_state_dict_loads_into_the_model(tmp_path, tied_once):
    model, fresh, path = Tied(), Tied(), tmp_path / "out.safetensors"
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    source = export(model, (torch.randint(50, (2, 3)),), tmp_path / "in.pt2")
    command("weights", source, "-o", path, "--state-dict", *["--tied-once"] * tied_once)
    if tied_once:
        load_model(fresh, path)
        assert safe_open(path, "pt").metadata() == {"format": "pt", "head.weight": "table.weight"}
    else:
        fresh.load_state_dict(load_file(path))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), **EXACTLY)
    assert "scratch" in write(lowering.load(source), path).data["tensors"]


def test_a_cast_program_gives_its_float8_weights_and_their_scales(tmp_path):
    lower(fixtures.path("gpt2"), tmp_path / "cast.pt2", "cast")
    command("weights", tmp_path / "cast.pt2", "-o", tmp_path / "out.safetensors", "--only", "@attention", "--skip=*.0")
    stock = torch.export.load(tmp_path / "cast.pt2").state_dict
    expected = {name: tensor.data for name, tensor in stock.items() if ".h.1.attn." in name}
    assert len(expected) == 6
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected, **EXACTLY)


def test_weights_without_data_are_refused_and_the_old_file_stays(tmp_path):
    with torch.device("meta"):
        source = export(Tower(), (torch.randn(1, 8),), tmp_path / "in.pt2")
    (path := tmp_path / "out.safetensors").write_text("old")
    with pytest.raises(CannotLower, match="meta device"):
        write(lowering.load(source), path)
    assert path.read_text() == "old"


def test_a_damaged_weight_is_not_passed_on(tmp_path):
    model = Tower()
    source = export(model, (torch.randn(1, 8),), tmp_path / "in.pt2")
    intact = model.last.weight.detach().numpy().tobytes()
    source.write_bytes(source.read_bytes().replace(intact, intact[::-1]))
    assert "damaged" in command("weights", source, "-o", tmp_path / "out.safetensors", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt2"]


def test_the_input_is_never_overwritten(tmp_path):
    source = export(Tower(), (torch.randn(1, 8),), tmp_path / "in.bin")
    before = source.read_bytes()
    command("weights", source, "-o", source, status=2)
    assert source.read_bytes() == before
