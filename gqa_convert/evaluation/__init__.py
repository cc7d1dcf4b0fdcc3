"""Quality, retrieval, speed and gates."""
