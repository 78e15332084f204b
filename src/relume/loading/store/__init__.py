"""The files of the model cache."""
