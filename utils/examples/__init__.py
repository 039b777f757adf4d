"""Examples that use only public names."""
