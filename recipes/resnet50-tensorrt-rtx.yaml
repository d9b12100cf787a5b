# ResNet-50 in fp16 for NVIDIA RTX GPUs, with a TensorRT-RTX engine.
# Give it labelled photographs with `--data DIRECTORY`: a labels.csv of file name and class index, or a subdirectory per class.
# With `--simulate`, the engine is built on a machine that has no GPU.
model: hf://microsoft/resnet-50
target: tensorrt-rtx
data:
  image: imagenet
passes:
  - fix_shapes: {batch: 1}
  - cleanup
  - fp16
  - compile
accuracy:
  relative_error: 0.02  # Leaves room for fp16 accumulation.
  top1_drop: 0.005  # Two images in 500.
