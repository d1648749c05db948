"""Large programs, made cheaply: one decoder block is exported, then repeated in the IR. They are kept in build/."""

import hashlib
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "large"
BLOCKS_OF_5000_NODES = 102
_FIRST = "layers.0"
_RECIPE = ("large.py", "decoder.py")


def path(blocks, width, kind="plain"):
    """A decoder with a complex rotary embedding, a complex weight in each block, and a dynamic batch."""
    stamp = hashlib.sha256(b"".join(Path(__file__).with_name(file).read_bytes() for file in _RECIPE)).hexdigest()[:8]
    file = FOLDER / f"{kind}-{blocks}x{width}-{stamp}.pt2"
    if not file.exists():
        for stale in FOLDER.glob(f"{kind}-{blocks}x{width}-*.pt2"):
            stale.unlink()
        write(file, blocks, width, kind)
    return file


def write(file, blocks, width, kind="plain"):
    """In a process of its own, so that the one that measures stays small."""
    subprocess.run([sys.executable, "-m", "benchmarks.large", file, str(blocks), str(width), kind], check=True)


def _repeat(program, blocks):
    """Copy the nodes and weights of the only block, each copy taking the result of the one before."""
    from lowering.archive.blobs import ComputedBlob
    from lowering.ir.graph import Value

    graph = program.graph
    inside = [node for node in graph if node.module.startswith(_FIRST)]
    weights = [value for value in program.weight_inputs if program.inputs[value].target.startswith(_FIRST)]
    entry = next(
        value for node in inside for value in node.operands if value.producer and value.producer.module == "embed"
    )
    result = previous = inside[-1].result
    users, after = list(result.uses), inside[-1].next
    added = []
    for block in range(1, blocks):
        mapping = {value: value for node in inside for value in node.operands} | {entry: previous}
        for value in weights:
            spec, weight = program.inputs[value], program.weight_of(value)
            target = spec.target.replace(_FIRST, f"layers.{block}")
            mapping[value] = Value(graph, value.name.replace("layers_0", f"layers_{block}"), value.type)
            program.inputs[mapping[value]] = spec._replace(target=target)
            blob = ComputedBlob(weight.blob.size, lambda source=weight.blob: [_rotated(source)])
            program.weights[target] = replace(weight, blob=blob, file_name="")
            added.append(mapping[value])
        for node in inside:
            copy = graph.copy_node(node, mapping, before=after)
            copy.metadata = {key: text.replace(_FIRST, f"layers.{block}") for key, text in node.metadata.items()}
        previous = mapping[result]
    for node in users:
        node.replace_operand(result, previous)
    position = graph.inputs.index(weights[0])
    graph.inputs[position:position] = added
    order = ["parameter", "buffer", "tensor_constant", "user_input"]
    graph.inputs.sort(key=lambda value: order.index(program.inputs[value].kind))


def _rotated(blob):
    """Other contents for each copy of a weight, so that nothing gains by finding them equal."""
    data = blob.read()
    cut = random.randrange(len(data)) // 8 * 8
    return data[cut:] + data[:cut]


def _build(file, blocks, width, kind):
    import lowering
    from benchmarks.decoder import export_one_block
    from lowering.bridge.exported import from_exported

    random.seed(0)
    program = from_exported(export_one_block(width, kind))
    _repeat(program, blocks)
    lowering.save(program, file)


if __name__ == "__main__":
    _build(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
