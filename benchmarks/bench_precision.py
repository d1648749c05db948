"""`precision` on pretrained models: the share of their matrix products in float16, and the error on other inputs."""

from pathlib import Path

import torch

import fixtures
from benchmarks import measure
from fixtures import decoding, pretrained
from lowering.bridge.interpreter import Interpreter
from lowering.driver import job
from lowering.ir import storage
from lowering.passes import registry

TEXTS = [
    "Short.",
    "The quick brown fox jumps over the lazy dog, and then takes a long nap in the afternoon sun.",
    "Two",
]


def chirp():
    """Ten seconds of a rising tone with overtones, padded with silence."""
    phase = torch.linspace(0, 1, 160_000, dtype=torch.float64).square() * 20_000
    wave = sum((phase * overtone).sin() / overtone for overtone in (1, 2, 3)).float() / 4
    return (torch.nn.functional.pad(wave + torch.randn(160_000) / 100, (0, 320_000))[None],)


CASES = {
    "flan_t5_small": (pretrained.Encoder, "google/flan-t5-small", lambda name: pretrained.tokenize(name, TEXTS)),
    "t5_small": (pretrained.Encoder, "google-t5/t5-small", lambda name: pretrained.tokenize(name, TEXTS)),
    "whisper": (pretrained.Listener, "openai/whisper-tiny", lambda name: chirp()),
    "smollm2": (
        pretrained.Logits,
        decoding.NAME,
        lambda name: [pretrained.tokenize(name, [TEXTS[0], " ".join(TEXTS)])[0][:1]],
    ),
}


@torch.no_grad()
def row(fixture, output):
    build, name, make_inputs = CASES[fixture]
    torch.manual_seed(0)
    args = make_inputs(name)
    changes = job.run(job.Job(fixtures.path(fixture), output, passes=(registry.parse("precision"),))).passes[0].changes
    got, want = Interpreter().run(storage.load(output), list(args)).outputs[0], build(name).eval()(*args)
    products = f"{changes.counts['narrow_products']} of {changes.counts['products']}"
    return name, products, f"{changes.data['share']:.0%}", float((got - want).norm() / want.norm())


if __name__ == "__main__":
    with measure.scratch() as folder:
        rows = (row(fixture, Path(folder, "out.pt2")) for fixture in CASES)
        measure.print_table(["model", "products in float16", "share of their work", "error"], rows)
