"""The benchmark of loading on demand."""
