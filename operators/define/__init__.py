"""What built-in operators are defined with: registration, checks and shared arithmetic."""
