# ResNet-50 in fp16 for DirectML on Windows, with tuned settings.
# Give it labelled photographs with `--data DIRECTORY`: a labels.csv of file name and class index, or a subdirectory per class.
model: hf://microsoft/resnet-50
target: directml
data:
  image: imagenet
passes:
  - fix_shapes: {batch: 1}
  - cleanup
  - fp16
  - tune
accuracy:
  relative_error: 0.02  # Leaves room for fp16 accumulation.
  top1_drop: 0.005  # Two images in 500.
