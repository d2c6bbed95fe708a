"""Constants that are importable without torch."""

VERSION = "0.2.0"
# The floating-point types that a backbone can run in.
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
