"""Device code that routes, sorts and permutes the tokens of a mixture of experts."""
