"""Every measurement that the manual gives. `python -m utils.benchmarks` lists them."""
