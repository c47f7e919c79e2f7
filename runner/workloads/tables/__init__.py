"""Tables: reading their files, inferring their columns, and encoding them for a model."""
