"""This package loads and saves pretrained weights and training state."""
