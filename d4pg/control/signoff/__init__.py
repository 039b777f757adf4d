"""What `evaluate` and `report` share: playing contenders, and turning their episodes into figures and words."""
