"""`relume batch`: reading rows, answering them and writing the answers are a module each."""
