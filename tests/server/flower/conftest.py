import os

# Flower reads these when it is imported. Without them it reports each run to its makers.
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
