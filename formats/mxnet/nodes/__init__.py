"""What each of MXNet's nodes computes, as operator calls."""
