"""The devices and precisions that can be asked for."""

DEVICES = ("auto", "cpu", "cuda", "torch-cpu")
INTEGER_DTYPES = ("int8", "int4")
HALF_DTYPES = ("bfloat16", "float16", "half")
DTYPES = ("auto", "float32", *HALF_DTYPES, *INTEGER_DTYPES)
