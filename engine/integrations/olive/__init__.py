"""Olive workflows as Burnish recipes."""
