"""This package holds all that depends on the private names or on the code of transformers.

Check it first when a new release of transformers breaks a test. Importing transformers takes seconds, so every
function imports what it needs when it is called.
"""
