"""From a model's files to weights on a back end, through the model cache."""
