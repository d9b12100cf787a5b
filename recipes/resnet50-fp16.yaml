# ResNet-50 in fp16 at half the size, with top-1 accuracy against fp32.
# Give it labelled photographs with `--data DIRECTORY`: a labels.csv of file name and class index, or a subdirectory per class.
model: hf://microsoft/resnet-50
data:
  image: imagenet
passes:
  - cleanup
  - fp16
accuracy:
  relative_error: 0.01
  top1_drop: 0.005  # Two images in 500.
