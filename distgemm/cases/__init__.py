"""This package holds the inputs, references and tolerances of the soak, the doctor, the benchmarks and the tests.

`collectives`, `linear` and `moe` each hold one family of operations, in two forms. A `make_*` function builds seeded
inputs of a given size. A `sample_*` function draws a call of a random size whose result is exact, for the soak.
`inputs`, `operands` and `sampling` generate the data, and `compare` and `tolerances` judge the results.
"""
