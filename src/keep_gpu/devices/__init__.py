"""Per vendor, telemetry: identify and read. Per engine: reserve, work and free."""
