"""This package holds the public functions, their autograd functions and their custom operators."""
