# SmolLM2-135M-Instruct with a KV cache, in fp16 for WebGPU, as a directory that transformers.js loads.
# Your own prompts, one per line, replace the built-in ones:
#   --data prompts.txt
# Without a GPU, add --simulate.
model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
task: generation
target: webgpu
passes:
  - cleanup
  - fuse
  # WebGPU accumulates in fp16, which in the output layer causes four fifths of the KL divergence.
  - fp16: {keep_nodes: ["*/lm_head/*"]}
layout: transformers.js
