"""This package makes peft's LoRA adapters work on a sharded model. It imports peft only once the user has."""
