"""A session holds the started roles, and offers what can be done with them."""
