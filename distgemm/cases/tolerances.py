"""These tolerances apply to results that are not exact.

Data movement, and GEMMs on small integers, are compared exactly and need none. Each `RTOL` bounds a relative error in
the 2-norm, `|actual - expected| / |expected|`.
"""

# The error against a high-precision reference may be this many times torch's error in the same dtype.
MAX_ERROR_RATIO = 2.0
# A layer's relative error may exceed that bound by this much, because torch's error can be 0.
LAYER_ERROR_MARGIN = 1e-6

# A GEMM against an FP32 GEMM of the same dequantized operands.
FP32_GEMM_RTOL = 1e-5
LOW_PRECISION_GEMM_RTOL = 4e-3

# `moe` against torch's grouped GEMM with the same dequantized weights. The baseline does not quantize activations.
MOE_RTOL = 0.02
QUANTIZED_ACTIVATION_MOE_RTOL = 0.1

# An operation under `torch.compile` against the eager call.
COMPILED_RTOL = 0.02
