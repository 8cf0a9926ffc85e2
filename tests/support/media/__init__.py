"""Images, videos, audio and cameras."""
