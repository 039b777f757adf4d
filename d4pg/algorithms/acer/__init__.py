"""ACER (Wang et al. 2017) for discrete actions."""
