"""Byzantine-robust aggregation: pure rules that turn the workers' gradients into one.

Here a *row* is one worker's flat gradient. Rules see the matrix of rows through `Rows`, so each gives the
same result on the whole matrix and on shards of its columns. `kernels` holds the passes over the data.
"""
