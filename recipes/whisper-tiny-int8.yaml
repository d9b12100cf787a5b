# Whisper-tiny for the CPU, with 8-bit weights in its decoder. Transcripts are compared with those of fp32.
# It needs a directory of recordings, with an optional .txt transcript beside each:
#   --data recordings
model: hf://openai/whisper-tiny
passes:
  - cleanup: {components: [decoder]}
  - int4:
      components: [decoder]
      bits: 8
      # These run once, on all 1,500 frames of the encoder, and at that size the fp32 kernel is twice as fast.
      keep_nodes: ["*/encoder_attn/[kv]_proj/*"]
