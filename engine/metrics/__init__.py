"""How far a model's outputs are from the baseline's, and whether the limits allow it."""
