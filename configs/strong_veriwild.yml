# The strong recipe at full size for one GPU. Its accuracy on this benchmark is unmeasured.
_BASE_: strong_vehicleid.yml
DATASETS:
  NAMES: ["SmallVeRiWild"]
  TESTS: ["SmallVeRiWild", "MediumVeRiWild", "LargeVeRiWild"]
OUTPUT_DIR: logs/strong_veriwild
