"""Attention in OpenVINO and ONNX Runtime, which the extra `bench` installs.

Each takes [batch, heads, tokens, dim], and returns a call that gives the output in that form. Any
change of layout or dtype that a peer needs is made beforehand, and is not timed.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Peer = Callable[[Tensor, Tensor, Tensor, bool], Callable[[], Tensor]]


def openvino(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # never loaded
    import openvino as ov
    from openvino import opset13

    kind = {torch.float32: ov.Type.f32, torch.bfloat16: ov.Type.bf16}[q.dtype]
    inputs = [opset13.parameter(list(x.shape), kind) for x in (q, k, v)]
    model = ov.Model(opset13.scaled_dot_product_attention(*inputs, causal=causal), inputs)
    settings = {"INFERENCE_PRECISION_HINT": kind, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()

    def shared(x: Tensor) -> Any:
        return ov.Tensor(x.view(torch.uint8).numpy(), ov.Shape(x.shape), kind)

    out = torch.empty_like(q)
    request.set_input_tensors(dict(enumerate(map(shared, (q, k, v)))))
    request.set_output_tensor(shared(out))

    def call() -> Tensor:
        request.infer(share_outputs=True)
        return out

    return call


def onnx_runtime(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    """In float32, because it has no bfloat16 attention on the CPU."""
    import onnxruntime
    from onnx import helper

    batch, heads, tokens, dim = q.shape
    feed = {
        name: x.transpose(1, 2).flatten(2).float().numpy()
        for name, x in zip("qkv", (q, k, v), strict=True)
    }
    own: dict[str, Any] = {"domain": "com.microsoft", "num_heads": heads}
    if causal:  # each time the fastest of its three attention operators
        feed["last"] = torch.full((batch,), tokens - 1, dtype=torch.int32).numpy()
        feed["total"] = torch.tensor([tokens], dtype=torch.int32).numpy()
        names = ["q", "k", "v", "", "", "last", "total"]
        node = helper.make_node(
            "GroupQueryAttention", names, ["out", "keys", "values"], kv_num_heads=heads, **own
        )
    else:
        node = helper.make_node("MultiHeadAttention", list(feed), ["out"], **own)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    graph = helper.make_graph(
        [node], "attention", inputs, [helper.make_empty_tensor_value_info("out")]
    )
    operators = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=operators, ir_version=10)

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # others run next
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    return lambda: (
        torch.from_numpy(session.run(["out"], feed)[0])
        .view(batch, tokens, heads, dim)
        .transpose(1, 2)
    )


PEERS: dict[str, Peer] = {"OpenVINO": openvino, "ONNX Runtime": onnx_runtime}
