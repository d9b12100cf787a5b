"""Import of the TFLite benchmark tool's profile."""
