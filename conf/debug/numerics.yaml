# Checks every op's output, and stops at the first that makes a NaN or an infinity.
mode: numerics
