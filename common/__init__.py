"""What every layer uses: errors, safe files, the machine's resources, and text for people."""
