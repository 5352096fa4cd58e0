"""How sums and maxima over neighbours are computed."""
