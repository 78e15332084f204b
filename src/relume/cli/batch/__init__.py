"""`relume batch`: `reading` gives rows, `running` answers them, `writing` records them and `sheet` makes the CSV."""
