"""One decoder, one ViT and one rotary, and under `families` only what differs."""
