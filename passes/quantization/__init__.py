"""Calibrated weight rounding that the `int8` and `int4` passes share."""
