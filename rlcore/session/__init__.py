"""The started roles, and what can be done with them."""
