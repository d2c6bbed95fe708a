"""GMBFF: "A Generated Multi Branch Feature Fusion Model for Vehicle Re-identification" (2021)."""
