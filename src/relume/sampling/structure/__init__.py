"""What lies between a user's schema, regex or grammar and llguidance. All but `digits` also runs without NumPy."""
