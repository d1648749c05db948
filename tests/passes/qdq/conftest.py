import pytest
import torch

from tests.passes.qdq.truth import assert_records_are_true, assert_round_trip
from tests.programs import export


@pytest.fixture
def lowered(tmp_path):
    """Export to model.pt2, check every mode on it, and return the annotated and the folded program."""

    def check(model, *args, **options):
        annotated, folded = assert_round_trip(export(model, args, tmp_path / "model.pt2", **options), tmp_path)
        assert assert_records_are_true(annotated)
        return annotated, folded

    return check


@pytest.fixture
def x():
    return torch.randn(4, 6)
