"""One folder for each kind of data, from reading its files to decoding its predictions."""
