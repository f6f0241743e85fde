"""This package holds inline PTX (`ptx.py`, and `sm90.py` for Hopper) and its emulation for Triton's interpreter."""
