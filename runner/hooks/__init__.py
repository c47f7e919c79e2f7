"""What the loop calls between graph calls."""
