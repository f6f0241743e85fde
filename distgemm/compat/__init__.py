"""The private interfaces of torch and Triton, and patches of both, each limited to the versions that need it."""
