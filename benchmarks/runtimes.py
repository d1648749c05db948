"""The four runtimes that run on Linux, through their stock converters, on one thread.

`convert(program, path)` writes the back end's file, and `load(path)` gives a function from tensors to the first output.
"""

import os

import torch

os.environ.update(CI="true", JAX_PLATFORMS="cpu", TQDM_DISABLE="1")  # CI=true turns OpenVINO's telemetry off


class Onnx:
    suffix = ".onnx"

    @staticmethod
    def convert(program, path):
        torch.onnx.export(program, dynamo=True, verbose=False).save(path)

    @staticmethod
    def load(path):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [formal.name for formal in session.get_inputs()]
        return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]


class ExecuTorch:
    suffix = ".pte"

    @staticmethod
    def convert(program, path):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(edge.to_executorch().buffer)

    @staticmethod
    def load(path):
        from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
        from executorch.runtime import Runtime

        _unsafe_reset_threadpool(1)
        data = path.read_bytes()
        program = Runtime.get().load_program(data)
        method = program.load_method("forward")
        return lambda *inputs, keep_alive=(data, program): method.execute(inputs)[0]


class LiteRT:
    suffix = ".tflite"

    @staticmethod
    def convert(program, path):
        import litert_torch

        litert_torch.convert(program.module(check_guards=False), program.example_inputs[0]).export(str(path))

    @staticmethod
    def load(path):
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(model_path=str(path), num_threads=1).get_signature_runner()
        dtypes = {name: entry["dtype"] for name, entry in sorted(runner.get_input_details().items())}

        def run(*inputs):
            pairs = zip(dtypes.items(), inputs, strict=True)
            return runner(**{name: x.numpy().astype(dtype, copy=False) for (name, dtype), x in pairs})["output_0"]

        return run


class OpenVino:
    suffix = ".xml"

    @staticmethod
    def convert(program, path):
        """The converter makes every size dynamic unless it is told them."""
        import openvino

        shapes = [openvino.PartialShape(list(x.shape)) for x in program.example_inputs[0]]
        openvino.save_model(openvino.convert_model(program, input=shapes), path, compress_to_fp16=False)

    @staticmethod
    def load(path):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda *inputs: request.infer([x.numpy() for x in inputs])[0]


RUNTIMES = {"onnx": Onnx, "executorch": ExecuTorch, "litert": LiteRT, "openvino": OpenVino}
