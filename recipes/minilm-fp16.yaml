# The MiniLM sentence encoder in fp16, with its masks and layer norms kept safe.
# It is verified on built-in sentences. To use your own, one per line, add `--data sentences.txt`.
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
passes:
  - cleanup
  - fp16
accuracy:
  relative_error: 0.01
