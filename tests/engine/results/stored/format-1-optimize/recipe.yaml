model: /project/digits.onnx
target: {provider: cpu, io_binding: false}
data: {path: /project/digits.npz, seed: 0}
passes:
- tune: {seconds: 18.7281260835, io_binding: true, keep_if: always}
accuracy: {}
latency: {seconds: 1.0}
output: /project/out/optimize
name: digits-optimized
simulate: false
evaluate: true
save_outputs: false
profile: false
