"""The guard behind a Flower strategy. Only `gradward.flower` imports this, since it needs the extra."""
