"""Storage types, devices, array descriptions, and the casts between them."""
