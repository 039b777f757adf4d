"""`d4pg.Loop`: a plant from its model."""
