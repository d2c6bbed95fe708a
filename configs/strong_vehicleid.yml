# The strong recipe at full size for one GPU. Its accuracy on this benchmark is unmeasured.
_BASE_: strong_veri.yml
DATASETS:
  NAMES: ["SmallVehicleID"]
  TESTS: ["SmallVehicleID", "MediumVehicleID", "LargeVehicleID"]
SOLVER:
  IMS_PER_BATCH: 128
OUTPUT_DIR: logs/strong_vehicleid
