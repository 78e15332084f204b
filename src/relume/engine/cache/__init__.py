"""What the engine remembers of its sequences: who uses which block, what each holds, and how many there are."""
