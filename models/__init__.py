"""Networks: one plain function each, `(spec, **settings) -> keras.Model`."""
