"""The way of docs/on-device.md, in int8 and on 2 blocks. ExecuTorch is held against the float model."""

import fixtures
from fixtures import decoding
from tests.programs import command


def test_int8_logits_stay_near_the_float_model_through_prefill_and_decode(tmp_path):
    passes = "stateless", "cast:storage=int8", "specialize:shapes=input_ids:1x16+input_ids:1x1,names=prefill+decode"
    command("run", fixtures.path("smollm2_cached"), "-o", tmp_path / "a.pte", *(f"-p{step}" for step in passes))
    ids, want = decoding.float_tokens(16, 16, blocks=2)
    got = decoding.Decoder(tmp_path / "a.pte").run(ids, prompt=16)
    assert (got - want).norm() / want.norm() < 0.05
