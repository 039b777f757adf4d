"""What `evaluate` and `report` share: playing a policy and its rival, and turning that into figures and words."""
