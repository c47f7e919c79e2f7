"""Forecasts: time series from tables, their windows, and their future values."""
