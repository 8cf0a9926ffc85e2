"""The layers from which decoders are built."""
