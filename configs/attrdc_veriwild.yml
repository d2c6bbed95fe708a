# The same on VERI-Wild, with attributes from its vehicle_info.txt.
_BASE_: attrdc_veri.yml
DATASETS:
  NAMES: ["SmallVeRiWild"]
  TESTS: ["SmallVeRiWild", "MediumVeRiWild"]
OUTPUT_DIR: logs/attrdc_veriwild
