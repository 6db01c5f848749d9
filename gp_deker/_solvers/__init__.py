"""Linear algebra on a covariance that is known only through its products and slices."""
