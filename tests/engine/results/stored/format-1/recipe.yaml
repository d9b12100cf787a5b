model: digits.onnx
target: {provider: cpu, io_binding: false}
data: {path: digits.npz, batch_size: 8, samples: 32, seed: 0}
passes:
- fix_shapes: {batch: 8, keep_if: always}
- cleanup: {keep_if: always}
- conv_transpose: {mode: auto, keep_if: always}
- fp16: {keep_io_types: true, keep_if: always}
accuracy: {top1_drop: 0.005}
latency: {seconds: 1.0}
output: out/s
name: quickstart
simulate: false
evaluate: true
save_outputs: false
profile: true
