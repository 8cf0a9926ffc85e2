"""The jobs that are built on a `Runtime`: documents, speech, pooling, fields and watching."""
