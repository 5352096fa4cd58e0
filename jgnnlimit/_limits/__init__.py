"""The limit of a network.

To follow `lim.error(x)`, read `limit`, the record that users hold, then `model_solver`, which calls `methods.solve` for
the limit and again for each replicate, and `solution`, which runs the program at any points. The methods that stand in
for P are in `means` and `suprema`. Where replicates would all err alike, `status` says so, and the error is infinite.
"""
