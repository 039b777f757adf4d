"""Process loops: a plant from its model, and PI controllers tuned on any simulator."""
