"""Model definitions: one decoder, and the families that map model files onto it."""
