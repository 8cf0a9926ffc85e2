"""The torch back end: plain operations on any device, and Triton kernels on CUDA."""
