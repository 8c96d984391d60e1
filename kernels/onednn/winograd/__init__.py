"""3x3 convolutions with fewer multiplications: Winograd's F(4, 3). Only tuning ever picks them."""
