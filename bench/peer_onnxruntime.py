"""ONNX Runtime's MatMulNBits on the CPU."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from peer import Case, Contender, cpu_contender, random_int_weight, verify

ACCURACY_LEVELS = {"exact": 1, "fast": 4}  # f32 and int8 arithmetic.


def prepare(case: Case) -> Contender | None:
    if not (int_format := case.int_format()):
        return None
    bits, group = int_format
    copies = case.cpu_copies(case.n * case.k * bits // 8)
    nodes, initializers = [], []
    for i in range(copies):
        codes, scales, decoded = random_int_weight(case, i)
        initializers += [
            numpy_helper.from_array(codes.reshape(case.n, case.k // group, -1), f"codes{i}"),
            numpy_helper.from_array(scales, f"scales{i}"),
        ]
        nodes.append(
            helper.make_node(
                "MatMulNBits",
                ["x", f"codes{i}", f"scales{i}"],
                [f"y{i}"],
                domain="com.microsoft",
                N=case.n,
                K=case.k,
                bits=bits,
                block_size=group,
                accuracy_level=ACCURACY_LEVELS[case.precision],
            )
        )
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [case.m, case.k])]
    outputs = [
        helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, [case.m, case.n])
        for node in nodes
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "products", inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    # Otherwise its idle threads would spin while the next contender runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    x = case.activations()
    binding = session.io_binding()
    bound_x = onnxruntime.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
    bound_x.update_inplace(x)
    binding.bind_ortvalue_input("x", bound_x)
    for output in outputs:
        y = onnxruntime.OrtValue.ortvalue_from_shape_and_type([case.m, case.n], np.float32)
        binding.bind_ortvalue_output(output.name, y)

    session.run_with_iobinding(binding)
    verify(y.numpy(), x, decoded)
    return cpu_contender(
        lambda: session.run_with_iobinding(binding), copies, onnxruntime.__version__
    )
