"""This package checks, before any weight changes, that each sharded block computes what the original does.

`block_inputs` records each block's arguments, `surrogates` builds small copies of the block, `trials` compares those
on a `mirror_group`, and `verdicts` merges the results of all ranks.
"""
