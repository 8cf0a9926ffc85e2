"""Gemma 3 and Gemma 4. `gemma4` has the decoder and the `Family`, `gemma4_vision` and
`gemma4_audio` each have a processor and a tower, and `gemma4_unified` is the model without towers.
"""
