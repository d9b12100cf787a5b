# The MiniLM sentence encoder in dynamic int8 for the CPU.
# Your own sentences, one per line, let it equalize the outlier channels, for much less error:
#   --data sentences.txt
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
passes:
  - cleanup
  - int8
accuracy:
  relative_error: 0.14  # Half the error of ONNX Runtime's `quantize_dynamic`.
  over: mean
