"""Transcription over a WebSocket, in OpenAI's events and in vLLM's."""
