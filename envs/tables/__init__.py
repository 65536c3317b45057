"""Tables of measured times: their file, and the space and the environments that look times up."""
