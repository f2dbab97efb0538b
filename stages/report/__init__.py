"""The `report` stage. It reads only the DuckDB file, and never imports torch."""
