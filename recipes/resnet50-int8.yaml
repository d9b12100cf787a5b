# ResNet-50 in static int8 for the CPU. If the limit asks for it, the layers that add the most error stay in fp32.
# It calibrates on photographs, so it needs `--data DIRECTORY`. A hundred are enough, and labels are optional.
model: hf://microsoft/resnet-50
data:
  image: imagenet
passes:
  - cleanup
  - int8
accuracy:
  relative_error: 0.018
  over: mean
