"""What the loop calls between executions."""
