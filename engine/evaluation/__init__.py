"""Running models, and measuring their accuracy, exactness and latency."""
