"""Run a .pt2 file on real back ends, with none of their checks turned off. Inputs and outputs are flat."""

import torch


def onnx_session(path, *, optimise=True):
    import onnxruntime

    model = torch.onnx.export(torch.export.load(path), dynamo=True, verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def onnx_runner(path, **options):
    """A function from the program's tensor inputs to its outputs, in ONNX Runtime."""
    session = onnx_session(path, **options)

    def run(*inputs):
        feed = {formal.name: x.contiguous().numpy() for formal, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def executorch_runner(path):
    """The same in ExecuTorch's runtime."""
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    buffer = to_edge(torch.export.load(path)).to_executorch().buffer
    program = Runtime.get().load_program(buffer)
    method = program.load_method("forward")

    def run(*inputs, keep_alive=(buffer, program)):
        return [output.clone() for output in method.execute([x.contiguous() for x in inputs])]

    return run
