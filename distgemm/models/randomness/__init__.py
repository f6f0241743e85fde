"""This package keeps random values equal on replicated activations, and independent on sharded ones.

`sources` finds the modules that can draw random values, and `scopes` makes those run in the torch function mode that
`mode` defines. `compiled_ops` has the custom operators that the mode needs under torch.compile.
"""
