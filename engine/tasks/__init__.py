"""How the components of a model bundle are run on one batch."""
