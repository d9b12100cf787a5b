"""Attention fusion: match a block to a neutral `AttentionMatch`, then lower it for the target."""
