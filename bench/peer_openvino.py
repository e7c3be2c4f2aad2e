"""OpenVINO's fully connected layer with compressed weights, on the CPU."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from peer import Case, Contender, cpu_contender, random_int_weight, verify


def prepare(case: Case) -> Contender | None:
    if not (int_format := case.int_format()):
        return None
    bits, group = int_format
    code_type = ov.Type.u4 if bits == 4 else ov.Type.u8
    copies = case.cpu_copies(case.n * case.k * bits // 8)
    parameter = ops.parameter([case.m, case.k], np.float32)
    products = []
    for i in range(copies):
        # The subgraph that OpenVINO's own weight compression writes, and its CPU plugin fuses.
        codes, scales, decoded = random_int_weight(case, i)
        stored = ov.Tensor(code_type, [case.n, case.k // group, group])
        stored.data[:] = codes.reshape(stored.data.shape)
        zero = ops.constant(np.array(2 ** (bits - 1), np.uint8))
        centred = ops.subtract(
            ops.convert(ov.op.Constant(stored), np.float16), ops.convert(zero, np.float16)
        )
        scaled = ops.multiply(centred, ops.constant(scales[..., None].astype(np.float16)))
        weight = ops.convert(ops.reshape(scaled, [case.n, case.k], False), np.float32)
        products.append(ops.matmul(parameter, weight, False, True))

    settings = {"INFERENCE_NUM_THREADS": case.threads, "PERFORMANCE_HINT": "LATENCY"} | (
        {"DYNAMIC_QUANTIZATION_GROUP_SIZE": group}
        if case.precision == "fast"
        else {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_PRECISION_HINT": "f32"}
    )
    model = ov.compile_model(ov.Model(products, [parameter]), "CPU", settings)
    request = model.create_infer_request()
    x = case.activations()
    request.get_input_tensor().data[:] = x

    def run() -> None:
        request.start_async()  # `infer` would also wrap every output for Python.
        request.wait()

    run()
    verify(request.get_output_tensor(copies - 1).data, x, decoded)
    return cpu_contender(run, copies, ov.__version__)
