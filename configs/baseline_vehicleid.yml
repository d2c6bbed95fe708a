# GMBFF's baseline on VehicleID.
_BASE_: gmbff_vehicleid.yml
PAPER: GMBFF baseline
MODEL:
  META_ARCHITECTURE: Baseline
  GMBFF:
    BOTTLENECK: 0
TEST:
  FUSION:
    METHOD: mean
OUTPUT_DIR: logs/baseline_vehicleid
