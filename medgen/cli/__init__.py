"""The `medgen` command."""
