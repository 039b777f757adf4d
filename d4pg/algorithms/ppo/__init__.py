"""PPO (Schulman et al. 2017), with the clipped objective or the adaptive KL penalty."""
