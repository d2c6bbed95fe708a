"""The backbones and augmentations of fastvehicle's supervised recipe."""
