"""Execution providers as data: capabilities, requirements, operator support rules and session configuration."""
