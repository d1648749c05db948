"""python -m surveys [--cached]: measure stock converters against `run --target`, and write docs/survey.md."""

import argparse
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from surveys import models

PAGE = Path(__file__).parent.parent / "docs" / "survey.md"
BACKENDS = {
    "onnx": "ONNX Runtime",
    "executorch": "ExecuTorch",
    "litert": "LiteRT",
    "openvino": "OpenVINO",
    "coreml": "Core ML (converts)",
}
TITLES = {
    "survey": "Chosen architectures",
    "drawn": "Drawn architectures",
    "held-out": "Held-out architectures",
    "blockers": "Reported blockers",
    "operators": "Operators",
}
METHOD = """\
The judge is `surveys/stock.py`. It opens a `.pt2` with `torch.export.load`, calls the back end's converter and runtime
as their docs say, with no check turned off, and compares the outputs with the eager model's. They must be within 2e-3
of each output's largest magnitude, and integers must be equal. A case has 300 seconds. ExecuTorch delegates to XNNPACK.
Core ML cannot run on Linux, so there a case works if it converts.

The architectures are from transformers and diffusers, shrunk to a block or two, with seeded random weights and
static sizes. They are judged on other inputs than the export's. `run --target` goes without `--verify`.

- **Chosen** architectures were picked for their variety (`fixtures/architectures.py`).
- **Drawn** ones come from a seeded shuffle of what the libraries offer, with a quota for each kind of model
  (`fixtures/drawing.py`). A model is passed over only if general rules cannot make it small, or if stock PyTorch cannot
  export it and load it again. So models that take several modalities at once are missing.
- **Held-out** ones are the next of that shuffle, as far as each kind has more. Some are close kin of others.
  Rules were written by looking at three that failed: `AutoencoderKLCogVideoX` on ExecuTorch, and `deepseek_v32` and
  `prophetnet` on LiteRT. Count those as failures to judge how models that nobody has tried will fare.
- **Blockers** are small programs that fail as public bug reports describe, each on the back ends that its report names
  (`fixtures/blockers.py`).
- **Operators** are PyTorch's float32 OpInfos that it can export and load again, each on one sample drawn with a seed
  (`fixtures/operators.py`). Of random numbers and fresh memory only the shape is judged. Calls that the tables took and
  that failed here have since been [banned](targets.md#how-the-built-in-tables-are-measured), so these are not unseen.

Some failures lie in how a stock runtime is called. ExecuTorch returns the inputs that a call writes before its outputs.
OpenVINO drops inputs that nothing reads, and shows bfloat16 as float16. LiteRT cannot return a tensor with no elements.

`python -m surveys.models --backend NAME MODEL` measures one pair, and `--debug` shows why it fails.
"""


class Row(NamedTuple):
    """A row of the table. `stock` and `ours` map (back end, case) to a verdict, and lack what was not measured."""

    title: str
    cases: list[tuple[str, str]]
    stock: dict[tuple[str, str], str]
    ours: dict[tuple[str, str], str]


def measure_models(cached_only):
    pairs = models.select_pairs(BACKENDS, TITLES)
    sides = [models.measure(pairs, models.Options(stock, cached_only=cached_only)) for stock in (True, False)]
    for group, title in TITLES.items():
        members = {pair: (pair.backend, pair.name) for pair in pairs if pair.set == group}
        verdicts = [{case: side[pair] for pair, case in members.items() if pair in side} for side in sides]
        yield Row(title, list(members.values()), *verdicts)


def format_table(columns, rows):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (columns, ["---"] * len(columns), *rows))


def format_count(row, verdicts, backend):
    """Stock has a verdict for free wherever ours needed no pass. Those alone would flatter it."""
    cases = [case for case in row.cases if case[0] == backend]
    if any(case in row.ours and case not in verdicts for case in cases):
        return "not measured"
    found = [verdicts[case] for case in cases if case in verdicts]
    mark = "†" if len(found) < len(cases) else ""
    return f"{found.count('ok')} of {len(found)}{mark}" if found else "not measured"


def format_counts(rows):
    lines = [
        [title, side, *(format_count(row, verdicts, backend) for backend in BACKENDS)]
        for row in rows
        for title, side, verdicts in ((row.title, "stock", row.stock), ("", "ours", row.ours))
    ]
    table = format_table(["Cases that work", "", *BACKENDS.values()], lines)
    total = 2 * sum(len(row.cases) for row in rows)
    measured = sum(len(row.stock) + len(row.ours) for row in rows)
    if measured == total:
        return table
    return (
        f"{table}\nThis page was written from the verdicts at hand: {measured:,} of {total:,}. A cell with † counts "
        "only the cases that were measured.\n"
    )


def format_failure(backend, name, verdict):
    """The cause is a back end's text, and stays text in the table."""
    word, _, cause = verdict.partition(" ")
    cause = " ".join("/".join(part.split("/")[-2:]) if part.count("/") > 2 else part for part in cause.split())
    cause = "".join(filter(str.isprintable, cause))[:160].replace("`", "'").replace("|", "\\|")
    return [BACKENDS[backend], f"`{name}`", word, f"`{cause}`" if cause else ""]


def format_failures(row):
    lines = [format_failure(*case, verdict) for case, verdict in row.ours.items() if verdict != "ok"]
    return f"\n### {row.title}\n\n{format_table(['Back end', 'Case', 'Verdict', 'Cause'], lines)}" if lines else ""


def format_page(rows):
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "diffusers"))
    backends = ", ".join(map(models.describe_versions, BACKENDS))
    failures = "".join(map(format_failures, rows)) or "\nEvery case that was measured works.\n"
    return (
        "# What runs on each back end\n\n"
        "`make survey` writes this page. *Stock* is an export given to the back end's converter as it is.\n"
        "*Ours* is the same export after `lower-model run --target`.\n\n"
        f"{format_counts(rows)}\n## Method\n\n{METHOD}\nMeasured with {libraries},\n{backends}.\n\n"
        "## What does not work\n\n"
        "*Unlowered* means that this tool wrote nothing. The other verdicts are the back end's, on what it wrote.\n"
        f"{failures}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m surveys", description=__doc__)
    parser.add_argument("--cached", action="store_true", help="start no back end: count only the verdicts at hand")
    parser.add_argument("--page", type=Path, default=PAGE, help="where to write")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    given.page.write_text(format_page(list(measure_models(given.cached))))
