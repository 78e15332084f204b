"""A request as the engine sees it: sequences to compute, and what to make of their logits."""
