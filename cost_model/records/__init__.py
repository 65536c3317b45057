"""What is kept of measurements: records, the SQLite database and archives."""
