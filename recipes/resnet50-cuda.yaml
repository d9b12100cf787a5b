# ResNet-50 in fp16 for CUDA, with tuned settings.
# Give it labelled photographs with `--data FOLDER`: a labels.csv of file name and class number, or a subfolder a class.
model: hf://microsoft/resnet-50
target: cuda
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
