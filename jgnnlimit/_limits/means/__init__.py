"""Methods for the means in a limit, and for any other function of a sample of neighbours."""
