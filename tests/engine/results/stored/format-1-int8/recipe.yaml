model: /project/digits.onnx
target: {provider: cpu, io_binding: false}
data: {path: /project/digits.npz, seed: 0}
passes:
- cleanup: {keep_if: always}
- int8: {mode: auto, aim: speed, search: true, per_channel: true, activation_type: auto, calibration: auto, calibration_batches: 64,
    keep_if: always}
accuracy: {top1_drop: 0.02}
latency: {seconds: 0.0}
output: /project/out/int8
name: int8
simulate: false
evaluate: true
save_outputs: false
profile: false
