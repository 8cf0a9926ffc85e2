"""Gemma 3 and Gemma 4.

`gemma4` has the decoder and the `Family`. `gemma4_vision` has the processor and the vision tower,
`gemma4_audio` extends that processor, and `gemma4_conformer` is the audio tower. `gemma4_unified`
is the model without towers.
"""
