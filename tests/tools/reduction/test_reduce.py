"""The search, on programs with planted ops, and the command around it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import fixtures
import lowering
from lowering.bridge.exported import from_exported
from lowering.ir.graph import Argument
from lowering.tools.reduction.faults import Fault
from lowering.tools.reduction.reducer import Limits, Reducer
from tests import forked
from tests.judge import run_stock
from tests.programs import export, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")


def long_program(planted):
    """2,000 nodes in 100 modules. `planted` has an op for some places."""
    program = from_exported(torch.export.export(nn.Tanh(), (torch.randn(4),)))
    graph, first = program.graph, program.graph.first
    value = first.result
    for place in range(1, 2000):
        node = graph.add(planted.get(place, "aten.sin.default"), [Argument("self", value)], value.type)
        node.metadata = {"nn_module_stack": f"L__self__,,Model;block{place // 20},blocks.{place // 20},Block"}
        value = node.result
    graph.outputs = [value]
    return program


def reduce(program, fails):
    reducer = Reducer(lambda part, seconds: Fault("failed", "") if fails(part) else None, Limits())
    assert reducer.start(program)
    reducer.shrink()
    return reducer


@pytest.mark.parametrize("places", [(1,), (777,), (1999,), (1, 1999), (300, 1234), (1019, 1020)])
def test_one_or_two_ops_among_two_thousand_take_at_most_forty_tries(places):
    planted = dict(zip(places, ["aten.erf.default", "aten.atan.default"], strict=False))
    reducer = reduce(long_program(planted), lambda part: {node.op for node in part.graph} >= set(planted.values()))
    assert [node.op for node in reducer.best.graph] == list(planted.values())
    assert [node.module for node in reducer.culprits] == [f"blocks.{place // 20}" for place in places]
    assert reducer.tries <= 40


def test_two_ops_that_fail_only_when_one_feeds_the_other():
    def fails(part):
        return any(
            n.op == "aten.atan.default" and n.operands[0].producer and "erf" in n.operands[0].producer.op
            for n in part.graph
        )

    planted = {5: "aten.atan.default", 900: "aten.erf.default", 901: "aten.atan.default", 1500: "aten.erf.default"}
    reducer = reduce(long_program(planted), fails)
    assert [node.op for node in reducer.best.graph] == ["aten.erf.default", "aten.atan.default"]
    assert reducer.tries <= 40


def test_the_search_does_not_slip_to_another_failure():
    def judge(part, seconds):
        ops = {node.packet for node in part.graph}
        if "aten.atan" in ops:
            return Fault("refused", "no kernel for aten.atan at node 7")
        return Fault("refused", "no kernel for aten.erf at node 7") if "aten.erf" in ops else None

    reducer = Reducer(judge, Limits())
    reducer.start(long_program({5: "aten.erf.default", 1500: "aten.atan.default"}))
    reducer.shrink()
    assert [node.op for node in reducer.best.graph] == ["aten.atan.default"]


def test_a_failure_that_no_part_shows_ends_the_search():
    program = long_program({})
    reducer = reduce(program, lambda part: part.graph is program.graph)
    assert reducer.best.graph is program.graph and reducer.tries <= 20


def has(word):
    """A command that fails while the program's JSON has this word. Members are stored, so it can be searched for."""
    return f"! grep -q -a {word} {{}}"


def run_reduce(*args, **options):
    return forked.command("reduce", *args, **options)


def test_a_command_finds_the_module_and_line_with_a_path_that_stays_text():
    os.mkdir(scratch := "a b; touch $(touch made) 'x")
    source = fixtures.path("llama4_text_dyn")
    test = has("aten.polar.default")
    result = run_reduce(source, "-o", "small.pt2", "--test", test, "--json", env={"TMPDIR": os.path.abspath(scratch)})
    report = json.loads(result.stdout)
    (culprit,) = report["culprits"]
    assert culprit["module"].endswith("rotary_emb") and culprit["line"].startswith("modeling_llama4.py:")
    assert ops_of("small.pt2") == ["aten.polar.default"] and report["failure"]["kind"] == "failed"
    assert not torch.export.load("small.pt2").range_constraints
    assert run_stock("small.pt2", [torch.export.load("small.pt2").example_inputs])
    assert sorted(os.listdir()) == [scratch, "small.pt2"]


class Private(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Conv1d(2, 2, 3)

    def forward(self, x):
        return self.second(self.first(x)).sin()


def test_random_weights_leave_out_the_weights_unless_the_failure_needs_them():
    model = Private()
    export(model, [torch.randn(1, 2, 8)], "in.pt2")
    secret = model.second.weight.detach().numpy().tobytes()
    run_reduce("in.pt2", "-o", "small.pt2", "--test", has("aten.conv1d"), "--random-weights")
    assert ops_of("small.pt2") == ["aten.conv1d.default"] and secret not in Path("small.pt2").read_bytes()
    Path("check.py").write_text(f"import sys\nsys.exit({secret!r} in open(sys.argv[1], 'rb').read())")
    result = run_reduce(
        "in.pt2", "-o", "small.pt2", "--test", f"{sys.executable} check.py {{}}", "--random-weights", "-q"
    )
    assert "holds the model's own weights" in result.stderr and secret in Path("small.pt2").read_bytes()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--test", "true {}"], "does not fail under the command"),
        (["--test", "false"], "has no {}"),
        (["--test", "no-such-command {}"], "cannot be started"),
        ([], "either --target"),
        (["--test", "false {}", "--script", "x.py"], "needs a --target"),
        (["--test", "false {}", "--timeout", "0"], "above 0"),
    ],
)
def test_a_mistake_is_status_2_and_writes_nothing(args, message):
    export(Private(), [torch.randn(1, 2, 8)], "in.pt2")
    assert message in run_reduce("in.pt2", "-o", "small.pt2", *args, status=2).stderr
    assert os.listdir() == ["in.pt2"]


def test_a_hang_is_reduced_and_the_time_limit_keeps_the_best():
    export(Private(), [torch.randn(1, 2, 8)], "in.pt2")
    hangs = f"{has('aten.conv1d')} || sleep 60"
    result = run_reduce("in.pt2", "-o", "small.pt2", "--test", hangs, "--timeout", "1")
    assert "hung: the command had not ended" in result.stdout and ops_of("small.pt2") == ["aten.conv1d.default"]
    later_hangs = "test -e seen && sleep 60; touch seen; false {}"
    result = run_reduce("in.pt2", "-o", "small.pt2", "--test", later_hangs, "--time-limit", "3")
    assert "the time limit of 3 s is spent" in result.stdout and len(ops_of("small.pt2")) == 3


def test_ctrl_c_writes_the_best_so_far():
    lowering.save(long_program({}), "in.pt2")
    test = "echo >> tries; test $(wc -l < tries) -lt 4 || { touch waiting; sleep 60; }; false {}"
    line = [sys.executable, "-m", "lower_model_cli", "reduce", "in.pt2", "-o", "small.pt2", "--test", test]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        while not os.path.exists("waiting") and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "it was interrupted" in process.communicate(timeout=50)[0]
    assert process.returncode == -signal.SIGINT and 300 < len(ops_of("small.pt2")) < 700


def test_a_target_without_a_back_end_judges_by_its_table():
    export(Private(), [torch.randn(1, 2, 8)], "in.pt2")
    Path("npu.toml").write_text('without = ["sin"]')
    assert "npu has no kernel for aten.sin" in run_reduce("in.pt2", "-o", "small.pt2", "--target", "npu.toml").stdout
    assert ops_of("small.pt2") == ["aten.sin.default"]


def test_the_script_shows_a_refusal_without_this_project():
    os.mkdir("out")
    name = 'out/sm"all\n.pt2'
    run_reduce(fixtures.path("camera_inverse"), "-o", name, "--target", "onnx", "--script", "report.py")
    assert ops_of(name) == ["aten.linalg_inv.default"] and "lowering" not in Path("report.py").read_text()
    result = forked.run(["python", "report.py"])
    assert result.returncode == 1 and "No ONNX function found" in result.stderr
