"""`relume bench`: the command, the loads that it times, and the work that a token takes."""
