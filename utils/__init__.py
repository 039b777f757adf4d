"""Tools for a checkout: a worked simulator, and the benchmarks. They are not installed."""
