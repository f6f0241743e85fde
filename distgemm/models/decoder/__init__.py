"""This package runs decoder layers of Llama's structure with fused operations and sequence parallelism.

`selection` decides for each call whether to do so, `layer` runs one layer, and `experts` runs its MoE block on this
rank's shard of the tokens, which `token_partition` describes.
"""
