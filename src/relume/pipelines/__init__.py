"""The public classes: pipelines, their handles and streamers."""
