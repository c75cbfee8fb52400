"""A source gives the training loop its groups, by sampling them or by reading them."""
