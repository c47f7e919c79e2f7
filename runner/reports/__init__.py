"""Pages that stand alone, and what sets runs apart."""
