"""This package holds the device code for activations, quantization, RMSNorm and rotary embeddings."""
