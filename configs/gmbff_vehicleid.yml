# GMBFF on VehicleID, where FC2 and BN2 stand before the classifier.
_BASE_: gmbff_veri.yml
MODEL:
  GMBFF:
    BOTTLENECK: 256
DATASETS:
  NAMES: ["SmallVehicleID"]
  TESTS: ["SmallVehicleID", "MediumVehicleID", "LargeVehicleID"]
SOLVER:
  SCHED: GMBFFVehicleID
  MAX_EPOCH: 30
OUTPUT_DIR: logs/gmbff_vehicleid
