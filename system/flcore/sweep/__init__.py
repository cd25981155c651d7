"""Many experiments from one TOML file, tuning included; docs/sweeps.md describes it."""
