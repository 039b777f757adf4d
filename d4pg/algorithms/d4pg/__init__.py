"""D4PG (Barth-Maron et al. 2018): a deterministic actor that climbs a distributional critic."""
