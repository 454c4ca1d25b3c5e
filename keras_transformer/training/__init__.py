"""What `keras-transformer train` does."""
