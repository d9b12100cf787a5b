"""Results kept by content, so that the same work is not done twice."""
