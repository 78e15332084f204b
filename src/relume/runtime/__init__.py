"""A loaded model with its engine, and the running of calls on it: what pipelines, commands and server share."""
