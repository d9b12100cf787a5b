"""Per-node latency from ONNX Runtime's profiler."""
