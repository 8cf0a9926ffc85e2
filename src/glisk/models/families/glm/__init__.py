"""GLM-4, GLM-4.1V and GLM-OCR."""
