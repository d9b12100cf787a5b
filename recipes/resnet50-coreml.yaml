# ResNet-50 in fp16 for Apple's GPU and Neural Engine, with tuned settings.
# Give it labelled photographs with `--data DIRECTORY`: a labels.csv of file name and class index, or a subdirectory per class.
model: hf://microsoft/resnet-50
target: coreml
data:
  image: imagenet
passes:
  - fix_shapes: {batch: 1}
  - cleanup
  - fp16
  - tune
accuracy:
  relative_error: 0.01
  top1_drop: 0.005  # Two images in 500.
