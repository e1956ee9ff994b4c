"""The scan of language data, in two passes over parts of a corpus that any process or machine can take.

The first pass looks for suspects in each part and leaves its digests on disk. The second applies what any
part found to all of them.
"""
