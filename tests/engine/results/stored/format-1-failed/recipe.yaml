model: /project/digits.onnx
target: {provider: cpu, io_binding: false}
data: {path: /project/digits.npz, seed: 0}
passes:
- cleanup: {keep_if: always}
- onnxconverter_fp16: {keep_io_types: true, min_positive_val: 1.0e-07, max_finite_val: 10000.0, disable_shape_infer: false,
    check_fp16_ready: true, keep_if: always}
accuracy: {relative_error: 1.0e-06}
latency: {seconds: 0.0}
output: /project/out/failed
name: failed
simulate: false
evaluate: true
save_outputs: false
profile: false
