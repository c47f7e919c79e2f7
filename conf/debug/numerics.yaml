# Checks every op's output, and stops at the first NaN or infinity.
mode: numerics
