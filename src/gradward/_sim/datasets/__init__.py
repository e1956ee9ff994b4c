"""Small real data sets for the demo and the arena."""

from gradward._sim.datasets.catalogue import DATASETS, Dataset, load_dataset

__all__ = ["DATASETS", "Dataset", "load_dataset"]
