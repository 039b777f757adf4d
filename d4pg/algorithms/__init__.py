"""The algorithms. `algorithm.py` and `builtin.py` describe them without TensorFlow, and the rest learn. Private."""
