"""Pictures, clips, audio and cameras."""
